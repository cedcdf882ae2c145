"""Ergo with its own tokenizer, for which vLLM adds a logits processor that is written in Triton."""

import shutil

import pytest

from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.survey import pairs
from tests.engines.survey.models import tiny_checkpoint
from tests.engines.vllm_tests.starts import IN_PROCESS, since

pytestmark = [pytest.mark.long, pytest.mark.on_host, since("0.36")]
CONTROLS = [f"<ctrl{number}>" for number in (0, 1, 2, 3, 4, 100)]
# SentencePiece's own three come first.
OPEN, CLOSE, CALL = 4, 5, 6


def test_a_reasoning_block_takes_no_special_token_but_its_end(target, tmp_path):
    import sentencepiece

    model = shutil.copytree(tiny_checkpoint("ErgoForCausalLM").folder, tmp_path / "model")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["".join(map(chr, range(0x4E00, 0x4E00 + 300)))]),
        model_prefix=str(model / "tokenizer"),
        model_type="char",
        control_symbols=CONTROLS,
        character_coverage=1.0,
    )
    sampling = Sampling(3, logit_bias={CALL: 100.0, CLOSE: 60.0, 40: 30.0})
    with target.offline(Options(str(model), "float32", environment=IN_PROCESS, **pairs.SIZES)) as engine:
        (reasoning,), (plain,) = engine.generate([Request([30, OPEN], sampling), Request([30, 31], sampling)])
    assert reasoning.tokens == [40, CLOSE, CALL]
    assert plain.tokens == [CALL] * 3
