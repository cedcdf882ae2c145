"""Makes transformers' model round inputs and cached values to int8, where the checkpoint says so."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dlpatch.errors import UnsupportedError
from dlpatch.kernels.contracts import QuantisedLinear

if TYPE_CHECKING:
    from dlpatch.checkpoints.cache import LayerScales

__all__ = ["Inputs", "Rounding"]

_EXPERT = re.compile(r"(.*)\.\w+\.experts\.(\d+)\.(\w+)")
_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
#: The projections in each of transformers' stacks of experts, in the order of their rows.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
#: What the releases of transformers call an attention layer's cache.
_CACHE_KEYWORDS = ("cache", "past_key_values", "past_key_value")

Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Inputs:
    """How a layer rounds its inputs."""

    op: type[QuantisedLinear[Any]]
    #: The step and the zero point, if they are fixed.
    steps: tuple[float, ...]


class Rounding:
    """Fixed steps always cut values to their range, which is no noise. They round only if `is_on`."""

    def __init__(self) -> None:
        self.is_on = False
        #: Whether the model has anything to round.
        self.is_used = False

    def add_to_layers(self, modules: Mapping[str, Any], inputs: Mapping[str, Inputs]) -> list[str]:
        """Returns the layers that are not among the modules, and in none of their stacks of experts."""
        stacks = {
            name.rsplit(".", 2)[0]: module
            for name, module in modules.items()
            if name.endswith(".experts") and all(hasattr(module, stack) for stack in _STACKS)
        }
        experts: dict[Any, dict[tuple[int, str], Change]] = defaultdict(dict)
        absent = []
        for name, how in inputs.items():
            change, expert = partial(self._inputs, how), _EXPERT.fullmatch(name)
            if name in modules:
                modules[name].register_forward_pre_hook(partial(_change_input, change))
            elif expert and expert[1] in stacks:
                experts[stacks[expert[1]]][int(expert[2]), _PARTS.get(expert[3], expert[3])] = change
            else:
                absent.append(name)
        for stack, changes in experts.items():
            stack.forward = partial(_run_in, _ExpertInputs(stack, changes), stack.forward)
        self.is_used |= bool(inputs)
        return absent

    def add_to_cache(self, attention: Any, scales: LayerScales) -> None:
        self.is_used = True
        if (norm := getattr(attention, "kv_a_layernorm", None)) is not None:
            scale = scales.of_latent()
            norm.register_forward_hook(lambda norm, inputs, latent: self._in_steps(latent, scale, 0.0))
            return
        parameters = inspect.signature(attention.forward).parameters if attention is not None else {}
        keyword = next((name for name in _CACHE_KEYWORDS if name in parameters), None)
        if keyword is None:
            raise UnsupportedError(
                f"transformers has no attention layer that takes {min(scales.names.values())}, so it is no "
                "reference for this checkpoint's int8 cache."
            )
        cache = {keyword: _Int8Cache(scales, self._in_steps)}
        attention.register_forward_pre_hook(lambda _, args, named: (args, named | cache), with_kwargs=True)

    def _inputs(self, how: Inputs, x: Tensor) -> Tensor:
        if self.is_on:
            return how.op.round_inputs(x.float(), *map(torch.tensor, how.steps)).to(x.dtype)
        return self._in_steps(x, *how.steps) if how.steps else x

    def _in_steps(self, x: Tensor, step: Tensor | float, zero: Tensor | float) -> Tensor:
        levels = (x.float() / step + zero).clamp(-128, 127)
        return (((levels.round() if self.is_on else levels) - zero) * step).to(x.dtype)


@dataclass(frozen=True)
class _Int8Cache:
    """Stands in for transformers' cache. It keeps nothing, since a pass has the whole sequence."""

    scales: LayerScales
    in_steps: Callable[[Tensor, Tensor, Tensor], Tensor]

    def update(self, keys: Tensor, values: Tensor, *others: Any, **named: Any) -> tuple[Tensor, ...]:
        """Keys and values are [batch, heads, tokens, size]."""
        steps = self.scales.by_channel(keys.shape[1], keys.shape[-1], values.shape[-1])
        return tuple(
            self.in_steps(x, scale[:, None, : x.shape[-1]], offset[:, None, : x.shape[-1]])
            for x, scale, offset in zip((keys, values), *steps, strict=True)
        )


class _ExpertInputs(TorchFunctionMode):
    """Changes the input of each product with one expert's slice of a stack, known by its address."""

    def __init__(self, experts: Any, changes: Mapping[tuple[int, str], Change]) -> None:
        super().__init__()
        self._changes = {
            matrix.data_ptr(): [changes.get((index, part), torch.clone) for part in parts]
            for stack, parts in _STACKS.items()
            for index, matrix in enumerate(getattr(experts, stack))
        }

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_product = function is torch.nn.functional.linear and len(args) == 2 and not kwargs
        if not (is_product and (changes := self._changes.get(args[1].data_ptr()))):
            return function(*args, **(kwargs or {}))
        pairs = zip(changes, args[1].chunk(len(changes)), strict=True)
        return torch.cat([function(change(args[0]), rows) for change, rows in pairs], -1)


def _change_input(change: Change, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return change(inputs[0]), *inputs[1:]


def _run_in(mode: TorchFunctionMode, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with mode:
        return forward(*args, **kwargs)
