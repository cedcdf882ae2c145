"""The base of every op contract."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar, Generic, TypeVar

import torch

from dlpatch.errors import DlpatchError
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
    #: This class's own `__call__` obeys `Batch.tree_mask`. It is not inherited. Without it, a kernel leaves
    #: such a call to the reference, and a reference that reads a cache refuses it.
    obeys_tree_mask: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.caches and "__call__" in vars(cls) and not vars(cls).get("obeys_tree_mask"):
            cls.__call__ = _without_trees(cls)  # type: ignore[method-assign]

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


def _without_trees(op_class: type[Op[Any]]) -> Callable[..., Any]:
    """Returns the class's `__call__`, in a form that cannot overlook a tree mask."""
    call: Callable[..., Any] = vars(op_class)["__call__"]
    contract = next(base for base in reversed(op_class.__mro__) if "__call__" in vars(base))
    reference = vars(contract)["__call__"]
    signature = inspect.signature(reference)
    # An op without a result only writes its cache, which a mask does not change.
    if "batch" not in signature.parameters or signature.return_annotation in (None, "None"):
        return call
    place = list(signature.parameters).index("batch") - 1

    @wraps(call)
    def guarded(self: Op[Any], *arguments: Any, **named: Any) -> Any:
        if (arguments[place] if place < len(arguments) else named["batch"]).tree_mask is None:
            return call(self, *arguments, **named)
        if not vars(contract).get("obeys_tree_mask"):
            raise DlpatchError(f"The op {self.name} cannot take drafts that form a tree. Draft a chain.")
        self.fall_back("its kernel takes no tree of drafts")
        return reference(self, *arguments, **named)

    return guarded
