"""Reads an adapter in PEFT's form, and refuses whatever would be left out of it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.errors import UnsupportedError

__all__ = ["Adapter", "Factors", "is_in_decoder", "is_same_weight", "read_adapter", "refuse_adapter"]

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.default)?(?:\.weight)?")
# PEFT saves the whole embedding and head beside their factors, though training has seldom changed them.
_COPY = re.compile(r"(?P<module>(?:.+\.)?(?:embed_tokens|lm_head))(?:\.base_layer)?\.weight")
_OUTSIDE = re.compile(r"vision|visual|audio|projector|(^|\.)mtp\.")
#: The settings that change what an adapter computes.
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
#: After these initialisations, the factors belong to a base model from which PEFT has taken a part.
_CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")


@dataclass(frozen=True)
class Factors:
    """What an adapter adds to one weight: `up @ down`. Stacked experts have one more axis in front."""

    #: [rank, in]
    down: Tensor
    #: [out, rank], with the adapter's scale in it.
    up: Tensor

    @property
    def rank(self) -> int:
        return self.up.shape[-1]

    def with_rank(self, rank: int) -> Factors:
        more = rank - self.rank
        return Factors(functional.pad(self.down, (0, 0, 0, more)), functional.pad(self.up, (0, more)))


@dataclass(frozen=True)
class Adapter:
    """An adapter on the host. The keys are the names of the base model's modules in transformers."""

    name: str
    factors: dict[str, Factors]
    #: Whole weights. The engine must find them equal to its own, or refuse the adapter.
    copies: dict[str, Tensor]

    @property
    def rank(self) -> int:
        return max(factors.rank for factors in self.factors.values())


def refuse_adapter(name: str, why: str) -> NoReturn:
    raise UnsupportedError(f"The LoRA adapter {name} cannot be applied: {why}.")


def read_adapter(
    name: str, config: Mapping[str, Any], tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> Adapter:
    """Returns the adapter in the model's dtype. `config` is what its `adapter_config.json` holds."""
    _check_settings(name, config)
    sides: dict[str, dict[str, Tensor]] = {}
    copies = {}
    for key, tensor in tensors.items():
        if found := _FACTOR.fullmatch(key.removeprefix(_PREFIX)):
            sides.setdefault(found["module"], {})[found["side"]] = tensor
        elif found := _COPY.fullmatch(key.removeprefix(_PREFIX)):
            copies[found["module"]] = tensor
        else:
            refuse_adapter(name, f"its tensor {key} is no low-rank factor, and would be ignored")
    # Some trainers save empty factors for a projection that the model does not have.
    sides = {module: pair for module, pair in sides.items() if any(x.numel() for x in pair.values())}
    if not sides:
        refuse_adapter(name, "it has no low-rank factors")
    return Adapter(name, {it: _factors(name, it, pair, config, dtype) for it, pair in sides.items()}, copies)


def is_in_decoder(module: str) -> bool:
    """A tower's layers may have the decoder's names and numbers, but they get other rows than a step's."""
    return not _OUTSIDE.search(module)


def is_same_weight(copy: Tensor, weight: Tensor) -> bool:
    """Says whether two weights differ by no more than rounding to 16 bits."""
    own = weight.detach().cpu()
    return copy.shape == own.shape and torch.allclose(copy.cpu().to(own.dtype), own, rtol=2**-7, atol=1e-7)


def _check_settings(name: str, config: Mapping[str, Any]) -> None:
    if str(kind := config.get("peft_type")).upper() != "LORA":
        refuse_adapter(name, f"its `peft_type` is {kind}")
    for setting in filter(config.get, _VARIANTS):
        refuse_adapter(name, f"its setting `{setting}` would be ignored")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        why = f"`init_lora_weights={start}` also changes the base model. Have PEFT convert it to plain LoRA"
        refuse_adapter(name, why)


def _setting(config: Mapping[str, Any], default: str, patterns: str, module: str) -> Any:
    """Returns a module's own rank or alpha. A pattern is an expression for the end of its name."""
    own = (config.get(patterns) or {}).items()
    return next((value for key, value in own if re.fullmatch(rf"(.*\.)?({key})", module)), config[default])


def _factors(
    name: str, module: str, pair: Mapping[str, Tensor], config: Mapping[str, Any], dtype: torch.dtype
) -> Factors:
    if len(pair) < 2:
        refuse_adapter(name, f"it has only the factor {next(iter(pair))} of {module}")
    down, up, rank = pair["A"], pair["B"], _setting(config, "r", "rank_pattern", module)
    if min(down.dim(), up.dim()) < 2 or (down.shape[-2], up.shape[-1]) != (rank, rank):
        shapes = f"{list(down.shape)} and {list(up.shape)}"
        refuse_adapter(name, f"its config gives {module} the rank {rank}, but the factors are {shapes}")
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    # A copy, because the tensor may be a view of a file that is written again.
    factors = Factors(down.to("cpu", dtype, copy=True), (up.cpu().float() * scale).to(dtype))
    if not (factors.down.isfinite().all() and factors.up.isfinite().all()):
        refuse_adapter(name, f"the factors of {module} are not finite in {dtype}")
    return factors
