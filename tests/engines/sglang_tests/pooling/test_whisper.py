"""The published whisper-tiny, whose decoder attends to 1,500 tokens of its encoder."""

import asyncio

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness import media
from tests.engines.harness.checks import compare, questions
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.sglang_tests.driver import completion_of
from tests.engines.sglang_tests.towers.driver import _as_file
from tests.engines.vllm_tests.towers.test_whisper import PROMPT, whisper

pytestmark = pytest.mark.long


def transcribe(engine, sounds, lengths):
    async def answer(sound, length):
        params = {"max_new_tokens": length, "temperature": 0, "ignore_eos": True}
        logprobs = {"return_logprob": True, "top_logprobs_num": 3, "logprob_start_len": -1}
        given = {"input_ids": [0]} if sound is None else {"prompt": "", "audio_data": _as_file(sound)}
        result = await engine.async_generate(**given, sampling_params=params, **logprobs)
        return completion_of(result, Sampling(logprobs=3))

    async def answer_all():
        # The server's health check has no sound.
        return await asyncio.gather(*map(answer, [*sounds, None], [*lengths, 2]))

    return engine.loop.run_until_complete(answer_all())[:-1]


def check_transcripts(target, lengths, **changes):
    sounds = [media.sound(1 + seed, seed) for seed in range(len(lengths))]
    options = Options(whisper(), target.dtypes[0], cache_tokens=8192, max_batch=3, **changes)
    with target.offline(options) as engine:
        answers = engine.run(transcribe, [sound.value for sound in sounds], lengths)
        observed, dtype = engine.observed, engine.dtype
        assert {"cross_attention", "vision_attention", "paged_attention"} <= observed.ops()
        assert not target.decodes_in_graphs or GRAPH not in observed.fallbacks()
    for sound, answer in zip(sounds, answers, strict=True):
        expected = questions.transcript_logprobs(options.model, media.Question(sound), PROMPT, answer.tokens)
        compare.assert_close(options.model, compare.logprob_errors(expected, answer), dtype)
        compare.assert_best(options.model, compare.shortfall(expected, answer.tokens), dtype)


def test_requests_that_begin_beside_others_hear_their_own_sound(target):
    check_transcripts(target, [3, 20, 6], chunk_tokens=2048)
