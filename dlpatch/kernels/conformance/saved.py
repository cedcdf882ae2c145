"""A call as a safetensors file: its tensors, and the rest as JSON in the file's metadata."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlpatch.errors import DlpatchError
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.conformance.call import Call, span
from dlpatch.kernels.contracts import CONTRACTS
from dlpatch.kernels.limits import CacheLayout
from dlpatch.kernels.op import Spec

__all__ = ["load", "save"]

FORMAT = 1


def save(call: Call, layout: CacheLayout, path: Path) -> None:
    """Writes `call`, whose caches have that layout, to `path`."""
    from safetensors.torch import save_file

    tensors: dict[str, Tensor] = {}

    def describe(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = span(value.detach()).to("cpu", copy=True)
            return {"tensor": name, "shape": list(value.shape), "strides": value.stride()}
        if isinstance(value, Batch):
            values = (getattr(value, field) for field in value.field_names())
            parts = tuple(list(part) if isinstance(part, Sequence) else part for part in values)
            return {"batch": describe(name, parts)}
        if isinstance(value, tuple):
            return {"tuple": [describe(f"{name}.{index}", part) for index, part in enumerate(value)]}
        return value

    description = {
        "format": FORMAT,
        "op": call.contract.name,
        "label": call.label,
        "cache_layout": layout,
        "spec_class": type(call.spec).__name__,
        "spec": {**asdict(call.spec), "dtype": str(call.spec.dtype).removeprefix("torch.")},
        "arguments": {name: describe(name, value) for name, value in call.arguments.items()},
    }
    save_file(tensors, path, metadata={"dlpatch": json.dumps(description)})


def load(path: Path, layout: CacheLayout) -> Call:
    """Reads a saved call. Raises `DlpatchError` for any other file, or for caches in another layout."""
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise DlpatchError("Replaying a saved call needs safetensors. Run: pip install safetensors") from None
    try:
        with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
            description = json.loads(file.metadata()["dlpatch"])
            if description["format"] != FORMAT:
                raise DlpatchError(f"{path} has format {description['format']}. Upgrade dlpatch to read it.")
            call = _call(description, file)
    except OSError as error:
        raise DlpatchError(f"Cannot read {path}: {error}") from None
    except (SafetensorError, KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise DlpatchError(f"{path} is not a call saved by DLPATCH_COMPARE ({error!r}).") from None
    if call.contract.caches and description["cache_layout"] != layout:
        raise DlpatchError(
            f"{path} holds {description['cache_layout']} caches and this vendor's are {layout}. "
            "Replay it on the vendor and chip that saved it."
        )
    return call


def _call(description: dict[str, Any], file: Any) -> Call:
    def restore(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            return file.get_tensor(value["tensor"]).as_strided(value["shape"], value["strides"])
        if "batch" in value:
            return _batch(restore(value["batch"]))
        return tuple(restore(part) for part in value["tuple"])

    stated = description["spec"]
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in stated.items()}
    fields["dtype"] = getattr(torch, stated["dtype"])
    contract = CONTRACTS[description["op"]]
    spec_class = getattr(sys.modules[contract.__module__], description["spec_class"])
    if not issubclass(spec_class, Spec):
        raise ValueError(f"{description['spec_class']} is not a spec")
    arguments = {name: restore(value) for name, value in description["arguments"].items()}
    return Call(contract, spec_class(**fields), arguments, description["label"])


def _batch(values: tuple[Any, ...]) -> Batch:
    names = Batch.field_names()
    if len(values) > len(names):
        raise DlpatchError(
            f"The saved batch has {len(values)} fields, and this release knows {len(names)}. "
            "Upgrade dlpatch to read it."
        )
    return Batch(**dict(zip(names, values, strict=False)))
