"""llm-compressor, which writes compressed-tensors."""

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.formats.makers import CALIBRATION, cases

CASES = cases(
    "compressed_tensors",
    "compressed_tensors_static",
    "compressed_tensors_static:bfloat16",
    "compressed_tensors_moe:bfloat16",
    "compressed_tensors_packed",
    "compressed_tensors_fp8:bfloat16",
    "mxfp8:bfloat16",
    "mxfp4:bfloat16",
    "mxfp4_moe:bfloat16",
)


def quantise(recipe, source, output, method=QuantizationModifier):
    groups = recipe()[0]["quantization_config"]["config_groups"]
    # The tool is left to choose how it stores each scheme.
    groups = {name: {key: group[key] for key in group if key != "format"} for name, group in groups.items()}
    kept = [f"re:{pattern}$" for pattern, scheme in recipe.plan.items() if not scheme]
    modifier = method(config_groups=groups, ignore=["lm_head", r"re:.*\.gate$", *kept])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    data = Dataset.from_list([{"input_ids": x, "attention_mask": [1] * len(x)} for x in CALIBRATION])
    oneshot(
        model=model, processor=tokenizer, recipe=modifier, dataset=data, num_calibration_samples=len(data)
    )
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)
