"""Follows each tensor of a checkpoint through an engine's loader, to see whether it reaches the model.

The loader gets the tensors as a subclass that notes what torch does with them. Unlike a torch mode, that
also works in the loader's threads. No values are read or copied.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from dlpatch.engines.shared.quantised.lazy import LazyWeight
from dlpatch.errors import UnsupportedError

__all__ = ["Reads"]

# The calls that return no tensor but still take a tensor's values. The others ask for its shape or the like.
_TAKES_VALUES = frozenset(
    {"item", "tolist", "numpy", "data_ptr", "__array__", "__bool__", "__float__", "__int__", "__index__"}
)


@dataclass(frozen=True)
class _Origin:
    reads: Reads
    #: The checkpoint's tensors that the values come from.
    names: frozenset[str]
    #: Whether the values still lie in the memory of the checkpoint's tensor.
    is_view: bool


class _Followed(Tensor):
    """A tensor of the checkpoint, or one that was made from such tensors."""

    _origin: _Origin

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if LazyWeight in types:
            # It has no values yet, so it must get the call.
            return NotImplemented
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            name = getattr(func, "__name__", "")
            if not isinstance(result, Tensor | tuple | list) or isinstance(result, torch.Size):
                is_write = result is None and name != "__get__"
                if not is_write and name not in _TAKES_VALUES:
                    return result
            inputs = [tensor for tensor in _tensors((*args, *kwargs.values())) if isinstance(tensor, cls)]
            return inputs[0]._origin.reads._note(name, args, kwargs, inputs, result) if inputs else result


class Reads:
    """What one load did with the tensors of its checkpoint."""

    def __init__(self) -> None:
        self.shapes: dict[str, torch.Size] = {}
        #: The tensors of which some values left the loader's hands.
        self.used: set[str] = set()
        #: How many values of each tensor were read. A value that was read twice counts twice.
        self.values_read: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[int, _Followed] = WeakValueDictionary()
        self._by_address: dict[int, frozenset[str]] = {}

    def follow(self, name: str, tensor: Tensor) -> Tensor:
        """Returns what the loader must get in place of the tensor."""
        self.shapes[name] = tensor.shape
        if isinstance(tensor, LazyWeight):
            tensor.origin.sources[0].on_read = partial(self._count, name)
            return tensor
        followed = self._follow(tensor, _Origin(self, frozenset([name]), is_view=True))
        vars(followed).update(vars(tensor))
        return followed

    def finish(self, model: torch.nn.Module) -> None:
        """Counts the tensors that the model has kept as used, and makes them plain tensors again."""
        for tensor in list(self._alive.values()):
            del tensor._origin
            tensor.__class__ = Tensor  # type: ignore[assignment]
        for module in model.modules():
            members = [*vars(module).values(), *module.parameters(False), *module.buffers(False)]
            for held in members:
                if isinstance(held, Tensor) and held.numel() and not held.is_meta:
                    for name in self._by_address.get(held.data_ptr(), ()):
                        self.used.add(name)
                        self.values_read[name] += self.shapes[name].numel()

    def _count(self, name: str, values: int) -> None:
        with self._lock:
            self.used.add(name)
            self.values_read[name] += values

    def _follow(self, tensor: Tensor, origin: _Origin) -> Tensor:
        followed: Any = tensor.as_subclass(_Followed)
        followed._origin = origin
        with self._lock:
            self._alive[id(followed)] = followed
            self._by_address[tensor.data_ptr()] = origin.names
        return followed  # type: ignore[no-any-return]

    def _note(
        self, call: str, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: list[_Followed], result: Any
    ) -> Any:
        """Notes one call, and returns its result with every new tensor followed."""
        if result is None or call in _TAKES_VALUES or kwargs.get("out") is not None:
            self._read(inputs, are_used=True)
            return result
        if call.endswith("_") and args and result is args[0]:
            sources = [tensor for tensor in inputs if tensor is not result]
            if call == "copy_" and sources:
                _check_copy(result, sources[0])
            self._read(sources, are_used=True)
            return result
        outputs = list(_tensors([result]))
        # Calls such as `contiguous` and `to` may return their argument.
        if not outputs or any(result is argument for argument in args):
            return result
        is_view = _memory_of(outputs[0]) == _memory_of(inputs[0])
        if not is_view:
            self._read(inputs, are_used=False)
        names = frozenset[str]().union(*(tensor._origin.names for tensor in inputs))
        origin = _Origin(self, names, is_view and inputs[0]._origin.is_view)
        if isinstance(result, Tensor):
            return self._follow(result, origin)
        return type(result)([self._follow(it, origin) if type(it) is Tensor else it for it in result])

    def _read(self, tensors: list[_Followed], *, are_used: bool) -> None:
        with self._lock:
            for tensor in tensors:
                if tensor._origin.is_view:
                    self.values_read.update(dict.fromkeys(tensor._origin.names, tensor.numel()))
                if are_used:
                    self.used |= tensor._origin.names


def _check_copy(target: Tensor, source: _Followed) -> None:
    if target.dtype == torch.int8 and source.is_floating_point():
        raise UnsupportedError(
            f"The checkpoint's config says that {min(source._origin.names)} is quantised, but the tensor "
            f"holds {source.dtype} values. Correct the config, or choose another checkpoint."
        )


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
