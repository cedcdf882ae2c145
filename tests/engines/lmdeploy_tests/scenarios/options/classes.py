"""Each option works, is refused by name, or is reported as having no effect."""

import argparse
import logging
from contextlib import contextmanager
from dataclasses import fields
from logging.handlers import BufferingHandler
from unittest import mock

import lmdeploy
import pytest

from dlpatch.engines.lmdeploy.arguments import ARGUMENTS, TURBOMINDS
from dlpatch.errors import UnsupportedError
from tests.engines.harness.checks import compare
from tests.engines.harness.models import checkpoint
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, answer, started


def _names(config):
    return {field.name for field in fields(config)}


@contextmanager
def _noticed():
    """Gives a list that, after the block, holds the options that dlpatch has warned of."""
    handler, names = BufferingHandler(100), []
    logging.getLogger("dlpatch").addHandler(handler)
    yield names
    logging.getLogger("dlpatch").removeHandler(handler)
    messages = [record.getMessage() for record in handler.buffer]
    names += [message.split("`")[1] for message in messages if message.startswith("`")]


def each_option_is_classed():
    assert _names(lmdeploy.PytorchEngineConfig) - ARGUMENTS.classed == set()
    assert _names(lmdeploy.TurbomindEngineConfig) - ARGUMENTS.classed - TURBOMINDS.classed == set()


def options_without_effect_are_reported():
    unused = {"cudagraph_capture_batch_sizes": [1, 3], "piecewise_cudagraph_max_tokens": 64}
    unused = {name: value for name, value in unused.items() if name in _names(lmdeploy.PytorchEngineConfig)}
    options = unused | {"prefill_interval": 3, "num_cpu_blocks": 4, "enable_metrics": False}
    with _noticed() as names, started(checkpoint("qwen2"), engine_arguments=options) as pipeline:
        compare.assert_greedy(checkpoint("qwen2"), PROMPT, answer(pipeline, logprobs=3), "float32")
    assert names == list(unused)


def turbominds_config_is_checked():
    from lmdeploy.archs import autoget_backend_config

    def convert(**options):
        return autoget_backend_config(checkpoint("qwen2"), lmdeploy.TurbomindEngineConfig(**options))[1]

    with pytest.raises(UnsupportedError, match="TurboMind's option `rope_scaling_factor`"):
        convert(rope_scaling_factor=2.0)
    with _noticed() as names:
        assert convert(session_len=99, cache_block_seq_len=32, max_prefill_iters=2).session_len == 99
    assert names == ["max_prefill_iters"]


def turbominds_flags_are_checked():
    from lmdeploy.cli.serve import SubCliServe

    def run(*flags):
        args = parser.parse_args(["api_server", checkpoint("qwen2"), *flags])
        args.run(args)

    parser = argparse.ArgumentParser()
    with mock.patch.object(SubCliServe, "subparsers", parser.add_subparsers()):
        SubCliServe.add_parser_api_server()
    # The flags are checked before a server starts.
    with mock.patch("lmdeploy.serve.openai.api_server.serve") as serve, _noticed() as names:
        run("--max-prefill-iters", "2")
        with pytest.raises(UnsupportedError, match="TurboMind's option `rope_scaling_factor`"):
            run("--rope-scaling-factor", "2")
    assert names == ["max_prefill_iters"] and serve.call_count == 1
