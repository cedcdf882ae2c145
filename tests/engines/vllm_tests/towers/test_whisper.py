"""The published whisper-tiny, whose decoder attends to 1,500 tokens of its encoder."""

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness import media
from tests.engines.harness.checks import compare, questions
from tests.engines.harness.models import download
from tests.engines.harness.protocol import Options, Sampling
from tests.engines.vllm_tests.driver import completion, parameters
from tests.engines.vllm_tests.starts import since

pytestmark = [pytest.mark.long, since("0.35")]

FILES = [
    "model.safetensors",
    *(f"{name}.json" for name in ("config", "generation_config", "preprocessor_config")),
    *("tokenizer.json", "tokenizer_config.json"),
]
# The start of a transcript, English, transcribing, and no timestamps.
PROMPT = [50258, 50259, 50359, 50363]


def whisper():
    return download("openai/whisper-tiny", FILES)


def transcribe(llm, requests):
    prompts = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, media.SAMPLES_A_SECOND)}},
            "decoder_prompt": {"prompt_token_ids": prompt},
        }
        for sound, prompt, _ in requests
    ]
    samplings = [parameters(Sampling(length, logprobs=3)) for *_, length in requests]
    for sampling in samplings:
        sampling.ignore_eos = True
    outputs = llm.generate(prompts, samplings, use_tqdm=False)
    return [(list(output.prompt_token_ids), completion(output.outputs[0], output)) for output in outputs]


def test_requests_that_begin_beside_others_hear_their_own_sound(target):
    sounds = [media.sound(1 + seed, seed) for seed in range(4)]
    # The last waits for the first one's place, and a prompt of one token looks like a decode step.
    prompts, lengths = [PROMPT, PROMPT[:2], PROMPT, PROMPT[:1]], [3, 12, 12, 6]
    requests = list(zip([sound.value for sound in sounds], prompts, lengths, strict=True))
    options = Options(whisper(), target.dtypes[0], cache_tokens=8192, chunk_tokens=4608, max_batch=3)
    with target.offline(options) as engine:
        answers = engine.run(transcribe, requests)
        observed, dtype = engine.observed, engine.dtype
        assert {"cross_attention", "vision_attention", "paged_attention"} <= observed.ops()
        if target.decodes_in_graphs:
            assert GRAPH not in observed.fallbacks() and 3 in observed.read("graph_steps")
    for sound, given, (prompt, answer) in zip(sounds, prompts, answers, strict=True):
        assert prompt == given
        expected = questions.transcript_logprobs(options.model, media.Question(sound), prompt, answer.tokens)
        compare.assert_close(options.model, compare.logprob_errors(expected, answer), dtype)
        compare.assert_best(options.model, compare.shortfall(expected, answer.tokens), dtype)
