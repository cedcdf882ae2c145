"""A quantised checkpoint that an update must not take."""

import shutil
from pathlib import Path

from safetensors.numpy import load_file, save_file


def without_scales(awq_checkpoint, folder):
    """Returns a copy in which one layer lacks its scales."""
    copy = shutil.copytree(awq_checkpoint, Path(folder) / "model")
    tensors = load_file(copy / "model.safetensors")
    del tensors["model.layers.0.self_attn.o_proj.scales"]
    save_file(tensors, copy / "model.safetensors")
    return str(copy)
