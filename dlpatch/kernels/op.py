"""The base of every op contract."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch

from dlpatch.kernels import fallbacks
from dlpatch.kernels.limits import Limits


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What is known of an op when its layer is built."""

    dtype: torch.dtype


SpecT = TypeVar("SpecT", bound=Spec)


class Op(Generic[SpecT]):
    """A contract, whose `__call__` is the plain-torch reference. A vendor's kernel is a subclass.

    An op holds no weights, and one instance serves every layer with the same spec. Activations may be
    strided views (slices of a fused projection) whose last axis is dense, and may have no tokens.
    Weights and caches are contiguous. Results have the spec's dtype; sums are float32.
    """

    name: ClassVar[str]
    #: Arguments that a kernel may overwrite. Callers use only the results.
    overwrites: ClassVar[tuple[str, ...]] = ()
    #: Arguments that are paged caches.
    caches: ClassVar[tuple[str, ...]] = ()

    def __init__(self, spec: SpecT, limits: Limits) -> None:
        self.spec = spec
        self.limits = limits

    @classmethod
    def unsupported(cls, spec: SpecT) -> str | None:
        """Why this kernel cannot serve `spec`; the layer then gets the reference."""
        return None

    def fall_back(self, reason: str) -> None:
        """Call before `super().__call__` when the arguments, not the spec, are outside the limits.

        Each distinct reason is reported once, so keep sizes that vary by step out of it.
        """
        fallbacks.record(self.name, reason)

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
        """A result in a form that is the same for every correct kernel."""
        if result is None:
            return []
        return list(result) if isinstance(result, tuple) else [result]
