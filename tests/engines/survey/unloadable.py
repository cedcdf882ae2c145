"""Starts that fail on any device, with or without dlpatch. Each was checked in the engine's source.

Such a pair still runs. Its entry counts only while the start fails with that error.
"""

from tests.engines.survey.outcomes import NO_CHECKPOINT, NOT_IN_THE_ENGINE, Outcome


def _never(reason):
    return Outcome(NOT_IN_THE_ENGINE, reason)


def _other_layout(what):
    """The engine may well load the published checkpoint, so the pair is untested, and that is a failure."""
    return Outcome(
        NO_CHECKPOINT, f"The engine wants the publisher's {what}, which transformers does not save."
    )


#: By engine and architecture: a part of the error, and the outcome.
UNLOADABLE = {
    ("vllm", "Cosmos3EdgeForConditionalGeneration"): (
        "Cannot find any model weights",
        _other_layout("folders"),
    ),
    ("vllm", "DoryForCausalLM"): ("lambda_1", _other_layout("two blocks for each layer")),
    ("vllm", "Ernie4_5_VLMoeForConditionalGeneration"): ("attribute 'embed_dim'", _other_layout("config")),
    ("vllm", "Inkling2LoopForConditionalGeneration"): ("checkpoints use model_type", _other_layout("config")),
    ("vllm", "InklingForCausalLM"): ("missing special tokens", _other_layout("tokenizer")),
    ("vllm", "KimiK25ForConditionalGeneration"): ("media_tokens_calculator", _other_layout("processor")),
    ("vllm", "Molmo2ForConditionalGeneration"): ("attribute 'vit_config'", _other_layout("config")),
    ("vllm", "MuseSparkForConditionalGeneration"): (
        "attribute 'num_shared_experts'",
        _other_layout("config"),
    ),
}


def explain(engine, architecture, output) -> Outcome | None:
    sign, outcome = UNLOADABLE.get((engine, architecture), ("", None))
    return outcome if sign in output else None
