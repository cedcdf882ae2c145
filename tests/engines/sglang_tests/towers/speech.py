"""Tiny models that take sounds."""

import json

from tests.engines.sglang_tests.towers.publishers import changed_copy
from tests.engines.survey.models import tiny_checkpoint
from tests.engines.survey.models.processors import PROCESSORS, Processor

_WHISPER = {"feature_extractor": ("WhisperFeatureExtractor", {"feature_size": 128})}
_QWEN2_AUDIO = Processor(
    "Qwen2AudioProcessor",
    ["<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"],
    {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"},
    _WHISPER,
    config_ids={"audio_token_index": "<|AUDIO|>"},
)
_OMNI_TOKENS = {
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
    "audio_token": "<|audio_pad|>",
}
_QWEN3_OMNI = Processor(
    "Qwen3OmniMoeProcessor",
    list(_OMNI_TOKENS.values()),
    PROCESSORS["qwen3_vl"].placeholders | {"audio": "<|audio_start|><|audio_pad|><|audio_end|>"},
    PROCESSORS["qwen3_vl"].parts | _WHISPER,
    attributes=_OMNI_TOKENS,
    config_ids={
        "audio_token_id": "<|audio_pad|>",
        "audio_start_token_id": "<|audio_start|>",
        "audio_end_token_id": "<|audio_end|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
)


def _with_processor(architecture, processor):
    def add_processor(folder):
        config = processor.changed_config(json.loads((folder / "config.json").read_text()))
        for name, content in (processor.files() | {"config.json": config}).items():
            (folder / name).write_text(json.dumps(content))

    return changed_copy(tiny_checkpoint(architecture).folder, add_processor, processor.files())


def qwen2_audio() -> str:
    return _with_processor("Qwen2AudioForConditionalGeneration", _QWEN2_AUDIO)


def qwen3_omni() -> str:
    return _with_processor("Qwen3OmniMoeForConditionalGeneration", _QWEN3_OMNI)
