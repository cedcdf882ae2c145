"""Makes a checkpoint of a model's first layers, out of links to the model's own files."""

from __future__ import annotations

import copy
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dlpatch.errors import ConfigurationError
from dlpatch.verify.model.checkpoint import Checkpoint, read_header, text_config

__all__ = ["cut", "is_beside_decoder", "kept_tensors"]

_LAYER = re.compile(r"((?:[^.\d][^.]*\.)*?)(?:layers?|h|blocks?)\.(\d+)\.")
_OTHER_TOWER = re.compile(r"vis|vit|image|audio|speech|projector|merger|resampler")
# Draft layers come after the last layer, so they go with it.
_DRAFT = re.compile(r"(^|\.)mtp[._]")
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|gguf)(\.index\.json)?")
_CHUNK_BYTES = 16 << 20
# ModelSlim's keys for an int8 cache, and what the names of its scales contain.
_CACHE_SCALES = {"kv_cache_type": ".kv_cache_", "kv_quant_type": ".kv_cache_", "fa_quant_type": ".fa_"}


def kept_tensors(checkpoint: Checkpoint, layers: int) -> dict[str, str]:
    """Returns the file of each tensor that the cut model has. Raises `ConfigurationError`."""
    if not checkpoint.is_safetensors:
        raise ConfigurationError(
            f"--layers cuts only safetensors, and this model has {checkpoint.weight_files[0]}. "
            "Convert it, or leave --layers out."
        )
    kept = {name: file for name, file in checkpoint.file_of.items() if _is_kept(name, layers)}
    if len(kept) == len(checkpoint.file_of):
        raise ConfigurationError(
            "This model cannot be cut, because its tensors' names show no layers. Leave --layers out."
        )
    return kept


def cut(checkpoint: Checkpoint, layers: int, folder: Path) -> Checkpoint:
    """Fills the new `folder`. Only from a file that also holds later layers are the kept tensors copied."""
    kept, by_file = kept_tensors(checkpoint, layers), defaultdict(list)
    for name, file in kept.items():
        by_file[file].append(name)
    folder.mkdir(parents=True)
    for file, names in by_file.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        _take(checkpoint.folder / file, names, folder / file)

    documents = {"config.json": _cut_config(checkpoint, layers)}
    if checkpoint.index_file:
        size = sum((folder / file).stat().st_size for file in by_file)
        documents[checkpoint.index_file] = {"metadata": {"total_size": size}, "weight_map": kept}
    if (description := checkpoint.description) and description.format == "modelslim":
        settings = _cut_description(description.settings, layers)
        if description.file == "config.json":
            documents["config.json"]["quantization_config"] = settings
        else:
            documents[description.file] = settings
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    for path in checkpoint.folder.iterdir():
        if not _WEIGHTS.fullmatch(path.name) and not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.absolute())
    return Checkpoint(folder)


def is_beside_decoder(name: str) -> bool:
    """Tells whether a tensor or a module is in a tower or a drafter, which number their own layers."""
    found = _LAYER.match(name)
    return bool(_DRAFT.search(name) or (found and _OTHER_TOWER.search(found[1])))


def _cut_description(settings: Mapping[str, Any], layers: int) -> dict[str, Any]:
    kept = {name: kind for name, kind in settings.items() if _is_kept(name, layers)}
    # The first layers often keep a 16-bit cache.
    for key, part in _CACHE_SCALES.items():
        if any(part in name for name in settings) and not any(part in name for name in kept):
            kept.pop(key, None)
    return kept


def _is_kept(name: str, layers: int) -> bool:
    if _DRAFT.search(name):
        return False
    found = _LAYER.match(name)
    return not found or bool(_OTHER_TOWER.search(found[1])) or int(found[2]) < layers


def _cut_config(checkpoint: Checkpoint, layers: int) -> dict[str, Any]:
    config, key, total = copy.deepcopy(checkpoint.config), checkpoint.layers_key, checkpoint.layers
    # Some configs repeat the decoder's settings at their top.
    for part in (text_config(config), config):
        if part.get(key) != total:
            continue
        part[key] = layers
        part.update({name: 0 for name in _DRAFT_COUNTS if part.get(name)})
        for name, value in part.items():
            is_for_each_layer = isinstance(value, list) and len(value) == total and "token" not in name
            if is_for_each_layer and name != "architectures":
                part[name] = value[:layers]
    return config


def _take(source: Path, names: list[str], target: Path) -> None:
    tensors, metadata, start = read_header(source)
    if absent := [name for name in names if name not in tensors]:
        raise ConfigurationError(f"{source} lacks {absent[0]}, which the index lists. Download it again.")
    if len(names) == len(tensors):
        target.symlink_to(source.absolute())
        return
    # The bytes are streamed, because the library would hold a whole shard in memory and needs torch for it.
    header: dict[str, Any] = {"__metadata__": metadata}
    spans = sorted((tensors[name]["data_offsets"], name) for name in names)
    size = 0
    for (begin, end), name in spans:
        header[name] = tensors[name] | {"data_offsets": [size, size + end - begin]}
        size += end - begin
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with source.open("rb") as reader, target.open("wb") as writer:
        writer.write(len(text).to_bytes(8, "little") + text)
        for (begin, end), _ in spans:
            reader.seek(start + begin)
            for at in range(begin, end, _CHUNK_BYTES):
                writer.write(reader.read(min(_CHUNK_BYTES, end - at)))
