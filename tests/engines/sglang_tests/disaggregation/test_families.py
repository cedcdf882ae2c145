"""Every kind of cache and state moves, also between nodes whose ranks split it in other ways."""

from dataclasses import replace

import pytest

from tests.engines.guarantees.test_int8_cache import PRECISIONS, model_of
from tests.engines.harness import media
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.observations import prefills
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.disaggregation.nodes import MARKS, Nodes, post, small

pytestmark = MARKS
# Around the ends of pages and chunks, and beyond every window and `index_topk`.
LENGTHS = (1, 2, 16, 17, 127, 128, 129, 257, 400)
PROMPTS = [random_prompt(length, f"moved {length}") for length in LENGTHS]
RETRACTS = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}


def assert_moves(target, for_prefill, for_decode, precision=None):
    """The decode node also sets requests aside, as it does when it is short of pages."""
    with Nodes(target, for_prefill, replace(for_decode, environment=RETRACTS)) as nodes:
        with nodes.decode.observed.watch() as steps:
            answers = nodes.answers(PROMPTS, Sampling(24, logprobs=3))
        assert nodes.retractions and not prefills(steps)
        with nodes.prefill.observed.watch() as steps:
            answers += nodes.answers([PROMPTS[-1][:300] + random_prompt(60, "another end"), PROMPTS[-1]])
        assert sum(part.new for step in steps for part in step) < 760, "the radix cache was not used"
        nodes.check(answers, precision)
        for node in (nodes.prefill, nodes.decode):
            node.wait_until_cache_is_free()


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen3_next", (2, 1)),
        ("nemotron_h", (1, 2)),
        ("gpt_oss", (1, 2)),
        ("deepseek_v32", (2, 1)),
        ("kimi_linear", (1, 1)),
        ("lfm2", (1, 1)),
    ],
    ids=str,
)
def test_a_family_moves(target, family, ranks):
    assert_moves(target, *(small(target, family, ranks=count) for count in ranks))


@pytest.mark.needs("modelslim")
def test_an_int8_cache_moves_into_a_radix_cache(target):
    options = replace(small(target, "qwen3"), model=model_of("by_channel_in_one_layer"), dtype="float16")
    caching = replace(options, server_arguments=["--disaggregation-decode-enable-radix-cache"])
    assert_moves(target, replace(options, ranks=2), caching, PRECISIONS["float16"])


@pytest.mark.on_host
def test_a_prompt_with_an_image_gets_one_servers_answer(target):
    options = small(target, "qwen2_5_vl", engine_arguments={})
    model = options.model
    question = media.Question(
        media.words(model, 9, "a"), media.image(model, 3, 4, 1), media.words(model, 5, "b")
    )
    plain = {
        "model": model,
        "messages": question.messages(),
        "temperature": 0,
        "max_tokens": 12,
        "logprobs": True,
    }

    def ask(server, body):
        tokens = post(server, "v1/chat/completions", body)["choices"][0]["logprobs"]["content"]
        return [each["token"] for each in tokens], [each["logprob"] for each in tokens]

    with Nodes(target, options, options) as nodes:
        room = {name: value for name, value in nodes.body([]).items() if name.startswith("bootstrap")}
        prefilled = nodes.clients.submit(post, nodes.prefill, "v1/chat/completions", plain | room)
        tokens, logprobs = ask(nodes.decode, plain | room)
        assert prefilled.result()
    with target.serve(options) as single:
        expected = ask(single, plain)
    assert len(tokens) == 12 and (tokens, pytest.approx(logprobs, abs=1e-3)) == expected
