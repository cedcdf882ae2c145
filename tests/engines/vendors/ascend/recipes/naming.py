"""Judges a checkpoint's architecture and format from its name, or else from the page that names it."""

import re
from dataclasses import dataclass

# The first pattern that occurs in the name counts. None: there is no tiny checkpoint to stand for it.
_ARCHITECTURES = {
    r"ocr|asr|transcribe|math-rm|internvl.*-a\d+b": None,
    r"qwen3-omni": "Qwen3OmniMoeForConditionalGeneration",
    r"deepseek-v4": "DeepseekV4ForCausalLM",
    r"deepseek-v3\.2": "DeepseekV32ForCausalLM",
    r"(deepseek|dsk)-(r1|v3)": "DeepseekV3ForCausalLM",
    r"glm-?5": "GlmMoeDsaForCausalLM",
    r"glm-?4": "Glm4MoeForCausalLM",
    r"kimi-k2\.": "KimiK25ForConditionalGeneration",
    r"kimi-k2": "DeepseekV3ForCausalLM",
    r"minimax-m2": "MiniMaxM2ForCausalLM",
    r"minimax-m3": "MiniMaxM3SparseForConditionalGeneration",
    r"qwen3\.\d.*-a\d+b": "Qwen3_5MoeForConditionalGeneration",
    r"qwen3\.\d": "Qwen3_5ForConditionalGeneration",
    r"qwen3-next": "Qwen3NextForCausalLM",
    r"qwen3-vl.*-a\d+b": "Qwen3VLMoeForConditionalGeneration",
    r"qwen3-vl": "Qwen3VLForConditionalGeneration",
    r"qwen3.*-a\d+b": "Qwen3MoeForCausalLM",
    r"qwen3": "Qwen3ForCausalLM",
    r"qwen2\.5-vl": "Qwen2_5_VLForConditionalGeneration",
    r"llava-onevision": "LlavaOnevisionForConditionalGeneration",
    r"qwen2|qwq": "Qwen2ForCausalLM",
    r"gemma-?4": "Gemma4ForConditionalGeneration",
    r"gpt-oss": "GptOssForCausalLM",
    r"internvl": "InternVLForConditionalGeneration",
    r"hunyuan-a13b": "HunYuanMoEV1ForCausalLM",
    r"hy3": "HYV3ForCausalLM",
    r"dots3": "Dots3NoteForCausalLM",
    r"minitron": "NemotronForCausalLM",
    r"mixtral": "MixtralForCausalLM",
}
#: No test writes these.
UNWRITTEN_FORMATS = ("w8a8sc", "w4a4", "quantized.w4a8", "kimi-k2-thinking")
_FORMATS = (*UNWRITTEN_FORMATS, "mxfp", "w4a8", "w8a8")
_PLACEHOLDER = re.compile(r"\$|<|your_model_path")


@dataclass(frozen=True)
class Model:
    architecture: str | None
    #: One of `_FORMATS`, or "float".
    format: str
    has_int8_cache: bool = False
    is_rotated: bool = False

    @property
    def kind(self) -> str:
        return f"{self.architecture or 'another architecture'} {self.format}{'c8' * self.has_int8_cache}"


def model_of(recipe) -> Model:
    name = recipe.model.rstrip("/").rpartition("/")[2]
    if _PLACEHOLDER.search(name):
        name = recipe.source.rpartition("/")[2]
    name = name.lower().replace("_", "-")
    architecture = next((found for key, found in _ARCHITECTURES.items() if re.search(key, name)), None)
    unnamed = "w8a8" if recipe.text("--quantization") == "ascend" and "a8" not in name else "float"
    kind = next((kind for kind in _FORMATS if kind in name), unnamed)
    return Model(architecture, kind, "a8c8" in name, "rot" in name)
