"""Two ranks with a mixture of experts: data parallelism, expert parallelism and dual-batch overlap."""

import re
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import NamedTuple

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.starts import since, small


class Start(NamedTuple):
    expert_parallel: bool
    padded: bool


STARTS = [Start(expert_parallel=True, padded=False), Start(expert_parallel=False, padded=True)]
pytestmark = [pytest.mark.long, since("0.35")]
data_parallel = pytest.mark.parametrize("start", STARTS, ids=str)


@pytest.fixture
def server(target, start):
    flags = ["--data-parallel-size", "2", "--api-server-count", "1"]
    if start.expert_parallel:
        flags.append("--enable-expert-parallel")
    options = Options(
        checkpoint("qwen3_moe"),
        target.dtypes[0],
        cache_tokens=4096,
        max_length=1024,
        server_arguments=flags,
        environment={"DLPATCH_PACKS": f"{__package__}.replica_probe", "SUITE_PAD_RANKS": str(start.padded)},
    )
    return target.shared(target.serve, options)


def on_rank(server, rank):
    pinned = copy(server)
    pinned.client = server.client.with_options(default_headers={"X-data-parallel-rank": str(rank)})
    return pinned.endpoint("completions")


def ask(server, rank, length, max_tokens):
    prompt = random_prompt(length, f"rank {rank}")
    return prompt, on_rank(server, rank).complete(prompt, Sampling(max_tokens, logprobs=3))[0]


def check(server, answers):
    compare.assert_all_greedy(server.model, answers, server.dtype)


@data_parallel
def test_an_idle_rank(server):
    check(server, [ask(server, 1, length=30, max_tokens=8)])
    assert [1, 30] in [step["counts"] for step in server.observed.read("agreements")]


@data_parallel
def test_unequal_loads(server):
    with ThreadPoolExecutor(6) as pool:
        asked = [pool.submit(ask, server, int(index == 0), 5 + 7 * index, 40) for index in range(6)]
    check(server, [future.result() for future in asked])
    decodes = [step["counts"] for step in server.observed.read("agreements") if not step["any_prefill"]]
    assert any(first > second for first, second in decodes)


@data_parallel
def test_one_rank_prefills_while_the_other_decodes(server, start):
    prompts = [random_prompt(5 + index, "decoding") for index in range(2)]
    streams = [on_rank(server, 0).create(prompt, Sampling(1000), stream=True) for prompt in prompts]
    with streams[0], streams[1]:
        for stream in streams:
            next(stream)
        answer = ask(server, 1, length=77, max_tokens=8)
    check(server, [answer])
    assert {"counts": [2, 77], "prefilling": False, "any_prefill": True} in server.observed.read("agreements")
    assert ([77, 77] if start.padded else [2, 77]) in server.observed.read("gathers")
    server.wait_until_cache_is_free()


@pytest.mark.parametrize("model", ["deepseek_v2", "deepseek_v3"])
def test_overlapping_halves_give_the_same_tokens(target, model):
    arguments = {"enable_dbo": True, "dbo_decode_token_threshold": 3, "dbo_prefill_token_threshold": 16}
    options = small(target, model, ranks=2, engine_arguments=arguments, environment={"DLPATCH_LOG": "debug"})
    with target.offline(options) as engine:
        # The kernels get a lone prompt in two halves, the second reading what the first has cached.
        with engine.observed.watch() as steps:
            situations.generate(engine, [list(range(300, 340))], [3])
        assert steps[:3] == [[(0, 40)], [(0, 20)], [(20, 20)]]
        situations.batched(engine)
        situations.cached_prefills_in_a_crowd(engine)
        halves = re.findall(r"overlapping halves of (\d+) and (\d+) tokens", engine.child.output())
        assert any(int(first) + int(second) < 8 for first, second in halves), "no decode step was split"
