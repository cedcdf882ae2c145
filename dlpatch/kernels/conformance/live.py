"""DLPATCH_COMPARE: runs each kernel beside the reference, and reports the first that parts from it."""

from __future__ import annotations

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from dlpatch.env import logger
from dlpatch.errors import DlpatchError
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.conformance import saved
from dlpatch.kernels.conformance.call import Call, copy_to, difference
from dlpatch.kernels.contracts import CONTRACTS
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.op import Op


class Shadow:
    """Stands in for a kernel, and returns the kernel's own results."""

    #: Errors spread, so only a process's first is worth reporting.
    reported: ClassVar[bool] = False

    def __init__(self, kernel: Op[Any], folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DlpatchError(f"DLPATCH_COMPARE must name a folder for saved inputs: {error}") from None
        self._kernel: Any = kernel
        self._reference: Any = CONTRACTS[kernel.name](kernel.spec, kernel.limits)
        self._signature = inspect.signature(cast(Any, self._reference))
        self._folder = folder
        self._unprepared = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def prepare(self, *weights: Tensor) -> tuple[Tensor, ...]:
        """Keeps the checkpoint's form in front of the kernel's."""
        self._unprepared = len(weights)
        return *(part.clone() for part in weights), *self._kernel.prepare(*weights)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_capture("DLPATCH_COMPARE checks every call")
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments, kept = dict(bound.arguments), dict(bound.arguments)
        if "packed" in arguments:
            packed = tuple(arguments["packed"])
            kept["packed"], arguments["packed"] = packed[: self._unprepared], packed[self._unprepared :]
        if Shadow.reported:
            return self._kernel(*arguments.values())

        caches = {name: arguments[name] for name in self._kernel.caches}
        if caches:
            blocks, kept["batch"] = _compact(arguments["batch"], next(iter(caches.values())).shape[1])
            kept |= {name: cache[blocks] for name, cache in caches.items()}
        kept |= {name: copy_to(kept[name], kept[name].device) for name in self._kernel.overwrites}
        call = Call(type(self._reference), self._kernel.spec, kept)

        result = self._kernel(*arguments.values())
        actual = self._kernel.comparable(result, kept) + [cache[blocks] for cache in caches.values()]
        scratch = replace(call, arguments=kept | {name: kept[name].clone() for name in caches})
        error, problem = difference(actual, scratch.run(self._reference))
        if error > call.tolerance:
            self._report(call, problem or f"error {error:.2g}, tolerance {call.tolerance:.2g}")
        return result

    def _report(self, call: Call, problem: str) -> None:
        Shadow.reported = True
        layer = _calling_layer()
        path = self._folder / f"{call.contract.name}-{os.getpid()}.safetensors"
        saved.save(replace(call, label=layer), self._kernel.limits.cache_layout, path)
        logger.error(
            "%s parts from the reference in %s (%s). Repeat it with: dlpatch verify --replay %s",
            *(call.contract.name, layer, problem, path),
        )


def _compact(batch: Batch, block_size: int) -> tuple[Tensor, Batch]:
    """The blocks that a batch uses, and the batch as it would be in a cache of those alone."""
    table, slots = batch.block_table.cpu().long(), batch.slots.cpu().long()
    used = torch.arange(table.shape[1], device="cpu") * block_size < table.new_tensor(batch.kv_lens)[:, None]
    ids = torch.cat(((table.clamp_min(0) * used).flatten(), slots // block_size))
    blocks, renamed = ids.unique(return_inverse=True)
    table, slots = (
        renamed[: table.numel()].view_as(table),
        renamed[table.numel() :] * block_size + slots % block_size,
    )
    device = batch.slots.device
    return blocks.to(device), batch.replace(block_table=table.int(), slots=slots.int()).to(device)


def _calling_layer() -> str:
    """The name, in the model, of the innermost module on the stack."""
    modules = []
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
            modules.append(owner)
        frame = frame.f_back
    for model in reversed(modules):
        names = {id(module): name for name, module in model.named_modules()}
        for module in modules:
            if names.get(id(module)):
                return str(names[id(module)])
    return type(modules[0]).__name__ if modules else "no module"
