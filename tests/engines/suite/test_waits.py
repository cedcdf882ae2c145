"""A decode step waits for the device once, for its tokens, with any options and at any batch size."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import situations, waits
from tests.engines.harness.protocol import Request
from tests.engines.harness.starts import EAGER, LATENT_MIXTURE, MAIN, Start, on

pytestmark = pytest.mark.simulator


def run(engine, samplings, prompt_length=9):
    requests = [
        Request(text.random_prompt(prompt_length, f"wait {n}"), each) for n, each in enumerate(samplings)
    ]
    waits.assert_one_wait_a_step(engine.observed, lambda: engine.generate(requests))


@on([MAIN, EAGER, Start("qwen3_moe"), LATENT_MIXTURE], smoke=True)
def test_a_greedy_answer_that_enters_a_new_block(engine):
    if {"experts", "latent_attention"} & engine.observed.fallbacks().keys():
        pytest.skip("This chip runs the reference, which reads the routing on the host.")
    run(engine, [waits.samplings(engine.model)["greedy"]], prompt_length=116)


@on([MAIN])
def test_each_option_alone(engine):
    for name, sampling in waits.available(engine).items():
        print(name)
        run(engine, [sampling])


@pytest.mark.smoke
def test_all_options_in_one_batch(target):
    options = situations.small_options(target, "llama", target.dtypes[0], cache_tokens=4096)
    with target.offline(options) as engine:
        run(engine, waits.available(engine).values())


@pytest.mark.long
def test_the_options_of_the_server(target):
    options = situations.small_options(target, "llama", target.dtypes[0], cache_tokens=4096)
    with target.serve(options) as server, ThreadPoolExecutor(16) as pool:
        chat = server.endpoint("chat")

        def ask(sampling):
            return chat.complete(text.random_prompt(9, "served"), sampling)

        for name, sampling in waits.available(chat).items():
            print(name)
            waits.assert_one_wait_a_step(
                server.observed, lambda each=sampling: list(pool.map(ask, [each] * 2))
            )
