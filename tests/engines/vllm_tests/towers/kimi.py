"""Moonshot's layouts of the tiny Kimi-K2.5, which vLLM's own classes need."""

import json
import re
import shutil
from pathlib import Path

from tests.engines.harness.storage import cache_folder, content_key, stored

_CODE = Path(__file__).with_name("kimi_processors.py")


def published_k25(folder) -> str:
    """Returns a copy whose image processor is in the checkpoint. transformers still reads it as before."""

    def change(copy):
        code = {"auto_map": {"AutoImageProcessor": f"{_CODE.stem}.ChunkProcessor"}}
        _change_image_processor(copy, lambda given: given | code | {"media_proc_cfg": given})

    return _changed(folder, change)


def kimi_vl(folder) -> str:
    """Returns the same weights as a Kimi-VL, whose tower is what Kimi-K2.5's computes for an image."""

    def change(copy):
        _change_image_processor(
            copy, lambda given: given | {"merge_kernel_size": [2, 2], "in_token_limit": 256}
        )
        code = {"auto_map": {"AutoProcessor": f"{_CODE.stem}.KimiVLProcessor"}}
        for name in ("processor_config.json", "preprocessor_config.json"):
            _change_file(copy / name, lambda given: given | code)
        _change_file(copy / "config.json", _kimi_vl_config)
        _rename_projector(copy / "model.safetensors")

    return _changed(folder, change)


def _kimi_vl_config(config):
    tower = config["vision_config"]
    sizes = {name: value for name, value in tower.items() if re.search("_size$|^num_", name)}
    return {
        "architectures": ["KimiVLForConditionalGeneration"],
        "model_type": "kimi_vl",
        "dtype": config["dtype"],
        "media_placeholder_token_id": config["image_token_id"],
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": config["text_config"],
        "vision_config": sizes,
    }


def _rename_projector(file):
    data = file.read_bytes()
    stop = 8 + int.from_bytes(data[:8], "little")
    header = data[8:stop].replace(b"proj.0.", b"linear_1.").replace(b"proj.2.", b"linear_2.")
    header = header.replace(b"mm_projector", b"multi_modal_projector")
    header += b" " * (-len(header) % 8)
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[stop:])


def _change_image_processor(folder, change):
    _change_file(folder / "preprocessor_config.json", change)
    _change_file(
        folder / "processor_config.json",
        lambda whole: whole | {"image_processor": change(whole["image_processor"])},
    )


def _change_file(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def _changed(folder, change):
    def write(draft):
        shutil.copytree(folder, draft)
        shutil.copy(_CODE, draft)
        change(draft)

    key = content_key(folder, change.__qualname__, _CODE.read_bytes(), Path(__file__).read_bytes())
    return str(stored(cache_folder() / "models" / f"tiny-{key}", write))
