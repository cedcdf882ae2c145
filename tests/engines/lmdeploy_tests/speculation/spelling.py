"""How lmdeploy is asked to speculate, and how it counts."""

from dataclasses import replace
from unittest import mock

from tests.engines.lmdeploy_tests.driver import before, driver
from tests.engines.lmdeploy_tests.speculation import models
from tests.engines.suite.features.speculation import Counts

METHODS = () if before("0.17") else ("eagle", "eagle3", "mtp", *(() if before("0.18") else ["dflash"]))
HAS_TREES = False


def with_drafter(options, method, drafts, drafter=None):
    """Returns the options with speculation. `method` is lmdeploy's own name."""
    config = {"method": method, "num_speculative_tokens": drafts} | ({"model": drafter} if drafter else {})
    flags = ["--speculative-algorithm", method, "--speculative-num-draft-tokens", str(drafts)]
    flags += ["--speculative-draft-model", drafter] if drafter else []
    return replace(
        options,
        engine_arguments=options.engine_arguments | {"speculative_config": config},
        server_arguments=[*options.server_arguments, *flags],
    )


def speculating(options, drafting, drafter):
    if drafting.method == "mtp":
        return with_drafter(options, "deepseek_mtp", drafting.depth)
    if drafting.method == "dflash":
        # lmdeploy refuses the pair.
        return with_drafter(replace(options, prefix_caching=False), "dflash", drafting.depth, models.dflash())
    drafter = models.eagle3() if drafting.method == "eagle3" else drafter
    return with_drafter(replace(options, model=models.llama()), drafting.method, drafting.depth, drafter)


def generate_and_count(pipeline, requests):
    """Counts in the scheduler, because the metrics drop a step whose output a later one overtakes."""
    from lmdeploy.pytorch.strategies.ar_spec.sequence import SchedulerSequenceARSpec

    update, steps = SchedulerSequenceARSpec._update_token_ids_decode, []

    def note(seq, token_ids, *args, **kwargs):
        steps.append(token_ids[1:] >= 0)
        update(seq, token_ids, *args, **kwargs)

    with mock.patch.object(SchedulerSequenceARSpec, "_update_token_ids_decode", note):
        answers = driver.generate(pipeline, requests)
    return answers, Counts(len(steps), sum(steps).tolist())


def counted(engine, requests):
    return engine.run(generate_and_count, requests)
