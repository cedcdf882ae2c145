"""Each patch by which vLLM's or SGLang's server refuses a request is needed for that.

lmdeploy has the same among the tests of its patches.
"""

import re
from dataclasses import dataclass, replace

import pytest

from tests.engines.guarantees.fuzzing import client
from tests.engines.guarantees.fuzzing.dialect import load_dialect
from tests.engines.guarantees.fuzzing.overflow import OVERFLOWING, overflowing_checkpoint
from tests.engines.harness.protocol import Options, is_before

pytestmark = [pytest.mark.long, pytest.mark.engine("vllm", "sglang"), pytest.mark.on_host]


@dataclass(frozen=True)
class Probe:
    """A request, and patterns for the reply's status and text with the patch and without it."""

    path: str
    body: dict | None
    right: str
    wrong: str
    since: str = "0"
    #: A route to call first, where the release has it.
    after: str | None = None
    before: str = "9999"


def completion(right, wrong, **fields):
    return Probe(
        "/v1/completions", {"prompt": [300, 301], "max_tokens": 8, "temperature": 0} | fields, right, wrong
    )


def generate(right, wrong, input_ids=(300, 301), **sampling):
    body = {"input_ids": list(input_ids), "sampling_params": {"max_new_tokens": 4} | sampling}
    return Probe("/generate", body, right, wrong)


OVERFLOW = "^400.*bfloat16"
DIED = "^(0|5..) "
UNKNOWN = completion("^400.*no field `no_such_field`", "^200", no_such_field=1)
SLEEP, WEIGHTS = "^400.*Sleep mode", "^400.*Weight transfer"
PAST_THE_GRAMMAR = completion(
    '^200.*"finish_reason":"stop"',
    '^500|"finish_reason":"length"',
    structured_outputs={"choice": [" aa"]},
    ignore_eos=True,
)
# It does not compile in the backend that an earlier grammar has chosen.
BAD_GRAMMAR = completion("^400.*structured output", "^500", structured_outputs={"json": {"$ref": "#"}})
FOUR_UNEQUAL_ANSWERS = {
    "n": 4,
    "seed": 0,
    "max_tokens": 200,
    "logit_bias": {"300": 100, "301": 97},
    "stop_token_ids": [301],
}

#: By engine: the patches that one server can do without, each with its probe. The last may end the server.
NEEDED = {
    "vllm": [
        {
            "check_fields": UNKNOWN,
            "end_with_the_grammar": PAST_THE_GRAMMAR,
            "blame_the_request": Probe(
                "/inference/v1/generate",
                {"token_ids": [300], "sampling_params": {"trace_decode_token_ids": []}},
                "^400.*trace_decode_token_ids",
                "^500",
                since="0.30",
            ),
            "wait_for_all_answers": Probe(
                "/inference/v1/generate",
                {"token_ids": [300], "sampling_params": FOUR_UNEQUAL_ANSWERS},
                '^200(.*"index"){4}',
                '^200(?!(.*"index"){4})',
                before="0.29",
            ),
            "explain_failed_grammars": BAD_GRAMMAR,
            "refuse_scaling": Probe(
                "/scale_elastic_ep", {"new_data_parallel_size": 2}, "^400.*Elastic expert", "^(?!.*dlpatch)"
            ),
            "refuse_scaling_in_the_route": Probe(
                "/scale_elastic_ep", {"new_data_parallel_size": 2}, "^400.*Elastic expert", "^(?!.*dlpatch)"
            ),
            "refuse_weight_checksums": Probe(
                "/weight_checker",
                {"action": "checksum"},
                "^400.*Updating weights",
                DIED,
                "0.33",
                before="0.34",
            ),
            "refuse_served_weight_updates": Probe(
                "/collective_rpc", {"method": "start_weight_update"}, WEIGHTS, DIED
            ),
            "refuse_served_sleep": Probe("/sleep?level=1", None, SLEEP, f"{DIED}|^200"),
            "refuse_served_cache_release": Probe(
                "/release_kv_cache_memory", None, SLEEP, f"{DIED}|^200", "0.31"
            ),
        },
        {
            "end_with_the_grammar": replace(PAST_THE_GRAMMAR, wrong='^400|"finish_reason":"length"'),
            "survive_failed_grammars": replace(BAD_GRAMMAR, wrong="^500.*EngineCore", before="0.26"),
        },
        {"report_failed_requests": completion(OVERFLOW, "^500", prompt=[OVERFLOWING])},
        {"end_failed_requests": completion(OVERFLOW, "^(?!.*bfloat16)", prompt=[OVERFLOWING])},
    ],
    "sglang": [
        {
            "check_openai_fields": UNKNOWN,
            "check_fields": Probe(
                "/generate", {"input_ids": [300], "no_such_field": 1}, "^400.*`no_such_field`", "^200"
            ),
            "blame_the_request": Probe("/stop_profile", None, "^400.*not in progress", "^500"),
            # The biased token is " ea".
            "stop_at_first_string": generate(
                '^200 {"text":" ",',
                '^200 {"text":" e",',
                stop=["a", "e"],
                logit_bias={"302": 100},
                temperature=0,
            ),
            "check_sleep_calls": Probe("/release_memory_occupation", {}, "^400.*Releasing memory", "^200"),
        },
        {
            "mark_failed_rows": generate(OVERFLOW, "^200", [OVERFLOWING], temperature=0),
            "check_prompt": generate("^400.*outside the vocabulary", DIED, [10**6]),
        },
        {"end_failed_requests": generate(OVERFLOW, "^(?!.*bfloat16)", [OVERFLOWING], temperature=0)},
        {
            "find_empty_rows": generate(
                "^400.*no token", f"{DIED}|^200", logit_bias={"300": 100}, repetition_penalty=1e-44
            )
        },
        {
            "answer_failed_calls": Probe(
                "/update_weights_from_tensor",
                {"serialized_named_tensors": ["bm8gdGVuc29y"]},
                "^400",
                DIED,
                after="/begin_weight_update",
            ),
        },
    ],
}


def pytest_generate_tests(metafunc):
    if "probes" in metafunc.fixturenames:
        groups = NEEDED.get(metafunc.config.getoption("engine"), [{"none": None}])
        metafunc.parametrize("probes", groups, ids=lambda probes: next(iter(probes)))


def replies(target, probes, is_patched):
    """Returns each probe of this release with its reply, by patch."""
    dialect = load_dialect(target.engine)
    probes = {
        name: probe
        for name, probe in probes.items()
        if is_before(target.engine, probe.before) and not is_before(target.engine, probe.since)
    }
    disabled = "" if is_patched else ",".join(f"{target.engine}.{name}" for name in probes)
    options = Options(
        overflowing_checkpoint(),
        "float16",
        cache_tokens=1024,
        max_length=256,
        server_arguments=dialect.server_arguments,
        environment={**dialect.environment, "DLPATCH_DISABLE": disabled},
    )
    with target.serve(options) as server:
        sent = {}
        for name, probe in probes.items():
            if probe.after:
                client.send(server.url, probe.after, {})
            sent[name] = client.send(server.url, probe.path, probe.body)
    return {name: (probes[name], f"{reply.status} {reply.text}") for name, reply in sent.items()}


def test_each_probe_gets_the_right_reply(target):
    probes = {name: probe for group in NEEDED[target.engine] for name, probe in group.items()}
    found = replies(target, probes, is_patched=True).items()
    odd = {name: reply for name, (probe, reply) in found if not re.search(probe.right, reply)}
    assert not odd, str(odd)


def test_none_does_without_its_patch(target, probes):
    found = replies(target, probes, is_patched=False).items()
    odd = {name: reply for name, (probe, reply) in found if not re.search(probe.wrong, reply)}
    assert not odd, str(odd)
