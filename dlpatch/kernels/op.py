"""The base of every op contract."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch

from dlpatch.kernels import fallbacks
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.state import StateKind

__all__ = ["Cases", "Op", "Packed", "Spec"]

# About two roundings of each dtype.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The settings of an op that are known when its layer is built."""

    dtype: torch.dtype

    def on_any_rank(self) -> Spec:
        """Returns the spec without what only says which share of the layer this rank has."""
        return self


SpecT = TypeVar("SpecT", bound=Spec)
#: A quantised weight in the form that its kernel's `prepare` chose.
Packed = tuple[torch.Tensor, ...]
#: Each case is a spec, the arguments by name and in order, and a label.
Cases = Iterator[tuple[Spec, dict[str, Any], str]]


class Op(Generic[SpecT]):
    """A contract, whose `__call__` is the plain-torch reference. A vendor's kernel is a subclass.

    An op holds no weights, and one instance serves every layer with the same spec. Activations may be
    strided views (slices of a fused projection) whose last axis is dense, and may have no tokens.
    Weights and caches are contiguous. Results have the spec's dtype; sums are float32.
    """

    name: ClassVar[str]
    #: Arguments that a kernel may overwrite. Callers use only the results.
    overwrites: ClassVar[tuple[str, ...]] = ()
    #: Arguments that are results of the op's `prepare`. In a case, they hold the arguments of `prepare`.
    packs: ClassVar[tuple[str, ...]] = ()
    #: Arguments that hold state between steps. The argument `batch` addresses them.
    caches: ClassVar[tuple[str, ...]] = ()
    #: The kind of that state. An op with `caches` must give it.
    state_kind: ClassVar[StateKind]

    def __init__(self, spec: SpecT, limits: Limits) -> None:
        self.spec = spec
        self.limits = limits

    @classmethod
    def unsupported(cls, spec: SpecT) -> str | None:
        """Returns the reason why this kernel cannot serve `spec`. The layer then gets the reference."""
        return None

    def fall_back(self, reason: str) -> None:
        """Records that this call runs the reference, because its arguments are outside the limits.

        Call it before `super().__call__`. Each distinct reason is reported once, so keep sizes that vary
        by step out of it.
        """
        fallbacks.record(self.name, reason)

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
        """Returns a result in a form that is the same for every correct kernel."""
        if result is None:
            return []
        return list(result) if isinstance(result, tuple) else [result]

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        """Returns the largest error allowed, as a share of the largest expected value.

        This and `cases` are read from the contract, so a kernel cannot loosen its own test.
        """
        return _TOLERANCES[dtype]

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        """Yields the calls that `dlpatch verify` makes. The first is an ordinary one, and is also timed."""
        raise NotImplementedError(f"The op {cls.name} has no cases. Give {cls.__name__} a `cases` method.")

    @classmethod
    def trial(cls, make: Inputs, spec: SpecT) -> Cases:
        """Yields the few calls with which a kernel is tried at start, at the shapes of `spec`.

        Every right kernel must agree with the reference on them, so they hold no near tie. Where the weights
        would be large, `Inputs.affordable` gives smaller specs.
        """
        return iter(())
