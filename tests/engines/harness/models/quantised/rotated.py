"""Rotates a model as ModelSlim's QuaRot does, and adds the files that it leaves for drafters."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.engines.harness.models.architectures import HIDDEN
from tests.engines.harness.storage import cache_folder, content_key, stored

ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(HIDDEN, HIDDEN)))[0].astype(np.float32)
#: The norms before each kind of layer that reads the hidden states. `\1` is the decoder layer.
_READERS = {
    r"(.*)self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)": [r"\1input_layernorm"],
    r"(.*)mlp\.(.*(gate|up)_proj|gate)": [r"\1post_attention_layernorm"],
    r"(.*)eh_proj": [r"\1enorm", r"\1hnorm"],
    r"(.*)shared_head\.head": [r"\1shared_head.norm"],
    "lm_head": ["model.norm"],
}


def rotate(config, weights):
    """Returns a model with the same logits, whose hidden states are turned by `ROTATION`."""
    turned = {name: weight.astype(np.float32) for name, weight in weights.items()}
    for name in weights:
        for pattern, norms in _READERS.items():
            if match := re.fullmatch(rf"{pattern}\.weight", name):
                names = [f"{match.expand(norm)}.weight" for norm in norms]
                parts = zip(np.hsplit(turned[name], len(names)), names, strict=True)
                turned[name] = np.hstack([part * weights[norm] @ ROTATION for part, norm in parts])
                turned |= {norm: np.ones(HIDDEN, np.float32) for norm in names}
        if name.endswith("embed_tokens.weight"):
            turned[name] = turned[name] @ ROTATION
        elif name.endswith(("o_proj.weight", "down_proj.weight", "eh_proj.weight")):
            turned[name] = ROTATION.T @ turned[name]
    return config, turned


def with_rotation_files(model, last_norm=None) -> str:
    """Returns a copy of a ModelSlim checkpoint. With `last_norm`, the float model's, it has `rot.weight`."""

    def write(folder):
        shutil.copytree(model, folder)
        (folder / "optional").mkdir()
        save_file({"global_rotation": ROTATION}, folder / "optional/quarot.safetensors")
        scope = {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}
        _update(folder / "quant_model_description.json", lambda it: it.update(optional={"quarot": scope}))
        if last_norm is not None:
            rot = (ROTATION.T * last_norm @ ROTATION).astype(np.float16)
            save_file({"rot.weight": rot}, folder / "rot.safetensors")
            _update(folder / "quant_model_description.json", lambda it: it.update(is_rot_used=True))
            for index in folder.glob("*.index.json"):
                _update(index, lambda it: it["weight_map"].update({"rot.weight": "rot.safetensors"}))

    key = content_key(model, last_norm is None, Path(__file__).read_bytes())
    return str(stored(cache_folder() / "models" / f"tiny-{key}", write))


def _update(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
