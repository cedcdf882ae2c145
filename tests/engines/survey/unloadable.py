"""Checkpoints that an engine loads on no device, with or without dlpatch. Each was checked in its source.

The engine reads only the publisher's form of these models, and transformers saves another. Such a pair still
runs. Its entry counts only while the start fails with that error.
"""

from tests.engines.survey.outcomes import OTHER_LAYOUT, Outcome

#: By engine and architecture: a part of the error, and what of the publisher's the engine wants.
UNLOADABLE = {
    ("sglang", "Cosmos3EdgeForConditionalGeneration"): ("Cannot find any model weights", "folders"),
    ("sglang", "Ernie4_5_VLMoeForConditionalGeneration"): ("`moe_layer_start_index`", "config"),
    ("sglang", "NemotronH_Omni_Reasoning_V3"): ("assert vision_config is None", "config"),
    ("sglang", "Step3p7ForConditionalGeneration"): ("has no attribute 'split'", "config"),
    ("vllm", "DoryForCausalLM"): ("lambda_1", "two blocks for each layer"),
    ("vllm", "Ernie4_5_VLMoeForConditionalGeneration"): ("`embed_dim`", "config"),
    ("vllm", "Inkling2LoopForConditionalGeneration"): ("checkpoints use model_type", "config"),
    ("vllm", "Step3p7ForConditionalGeneration"): ("`output_dim`", "config"),
}


def explain(engine, architecture, output) -> Outcome | None:
    sign, wanted = UNLOADABLE.get((engine, architecture), (None, None))
    return Outcome(OTHER_LAYOUT, f"the publisher's {wanted}") if sign and sign in output else None
