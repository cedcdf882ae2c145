"""Reads which layers of a quantised checkpoint are quantised, and how. It imports no engine and no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dlpatch.engines.shared.features import QUANTISED
from dlpatch.engines.shared.support import Support
from dlpatch.errors import UnsupportedError

__all__ = ["MODELSLIM_FILE", "AwqScheme", "Checkpoint", "Int8Scheme", "Scheme", "read_checkpoint"]

#: ModelSlim describes a checkpoint in this file, and not in `config.json`.
MODELSLIM_FILE = "quant_model_description.json"


@dataclass(frozen=True)
class Int8Scheme:
    """Symmetric int8 weights with a scale for each output, for `W8A8Linear`."""

    #: Whether the checkpoint also stores `weight_offset`, which must be zero.
    has_offset: bool = False


@dataclass(frozen=True)
class AwqScheme:
    """4-bit weights with a scale and a zero point for each group of inputs, for `W4A16Linear`."""

    #: None if all inputs of a layer are one group.
    group_size: int | None


Scheme = Int8Scheme | AwqScheme
#: Returns an engine's names for a layer that the checkpoint names.
Rename = Callable[[str], Iterable[str]]


def read_checkpoint(method: str, settings: Mapping[str, Any], support: Support) -> Checkpoint:
    """Reads a `quantization_config` by its `quant_method`, or `MODELSLIM_FILE` by the method "modelslim".

    Raises `UnsupportedError` if the engine's table refuses the format, or if no op can run the checkpoint.
    """
    key = method.lower().replace("-", "_")
    if key in QUANTISED:
        support.require(key)
    if key not in _READERS:
        support.refuse_op(f"{method} linear layers")
    return _READERS[key](method, settings, support)


class Checkpoint(ABC):
    """The quantisation of one checkpoint. `read_checkpoint` makes it."""

    def __init__(self, method: str, settings: Mapping[str, Any], support: Support) -> None:
        self.method = method
        self._support = support
        self._read(settings)

    def scheme_for(self, layer_names: Sequence[str]) -> Scheme | None:
        """Returns the scheme of a linear layer, or None if the layer is not quantised.

        A layer that the engine fuses has several names in the checkpoint, such as `...q_proj`, `...k_proj`
        and `...v_proj`. Raises `UnsupportedError` if their schemes differ.
        """
        schemes = {self._scheme_of(name) for name in layer_names}
        if len(schemes) > 1:
            raise UnsupportedError(
                f"This checkpoint does not quantise {', '.join(layer_names)} in the same way, "
                f"but {self._support.engine} fuses them into one layer. Choose another checkpoint."
            )
        return schemes.pop()

    def check_experts(self, layer_name: str) -> None:
        """Raises `UnsupportedError` if the experts of this layer, such as `...mlp.experts`, are quantised."""
        if self._scheme_of(f"{layer_name}.0.down_proj"):
            self._support.refuse_op("quantised experts", layer_name)

    def check_output_head(self, layer_name: str = "lm_head") -> None:
        """Raises `UnsupportedError` if the head is quantised. Call it unless the head is the embedding."""
        if self._scheme_of(layer_name):
            self._support.refuse_op("a quantised output head")

    def has_bias(self, layer_name: str) -> bool:
        """Tells whether the format lists a bias for the layer, which the architecture may lack."""
        return False

    @abstractmethod
    def add_aliases(self, rename: Rename) -> None:
        """Lets `scheme_for` also take the engine's names, for a model that renames its layers."""

    @abstractmethod
    def _read(self, settings: Mapping[str, Any]) -> None:
        """Keeps what `_scheme_of` needs, and refuses what no op can run."""

    @abstractmethod
    def _scheme_of(self, layer_name: str) -> Scheme | None: ...

    def _refuse_quantised_cache(self, setting: str) -> None:
        if self._support.refusal("quantised_cache"):
            raise UnsupportedError(
                f"This {self.method} checkpoint has a quantised KV cache ({setting}), "
                "which dlpatch does not support. Use one with a 16-bit cache."
            )


class _Awq(Checkpoint):
    def _read(self, settings: Mapping[str, Any]) -> None:
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            self._support.refuse_op(f"{bits}-bit AWQ linear layers")
        if not settings.get("zero_point", True):
            self._support.refuse_op("AWQ linear layers without zero points")
        if (layout := str(settings.get("version", "gemm")).lower()) != "gemm":
            self._support.refuse_op(f"AWQ linear layers in the {layout} layout")
        if settings.get("lm_head"):
            self._support.refuse_op("a quantised output head")
        group_size = settings.get("group_size", settings.get("q_group_size", -1))
        self._scheme = AwqScheme(group_size if group_size > 0 else None)
        self._skipped = [name.strip(".") for name in settings.get("modules_to_not_convert") or ()]

    def check_output_head(self, layer_name: str = "lm_head") -> None:
        """AWQ quantises the head only under the key `lm_head`, which was checked already."""

    def add_aliases(self, rename: Rename) -> None:
        self._skipped = _with_aliases(self._skipped, rename)

    def _scheme_of(self, layer_name: str) -> Scheme | None:
        # An entry names whole modules: `mlp.gate` is a router, and does not cover `mlp.gate_proj`.
        return None if any(f".{name}." in f".{layer_name}." for name in self._skipped) else self._scheme


class _CompressedTensors(Checkpoint):
    def _read(self, settings: Mapping[str, Any]) -> None:
        if settings.get("kv_cache_scheme"):
            self._refuse_quantised_cache("kv_cache_scheme")
        if settings.get("transform_config"):
            self._support.refuse_op("rotated linear layers")
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            self._support.refuse_op("sparse linear layers")
        groups = (settings.get("config_groups") or {}).values()
        for group in groups:
            weights, inputs = _describe(group.get("weights")), _describe(group.get("input_activations"))
            if (weights, inputs) != ("symmetric int8 by channel", "dynamic symmetric int8 by token"):
                self._support.refuse_op(f"linear layers with weights in {weights} and inputs in {inputs}")
        self._targets = [target for group in groups for target in group["targets"]]
        self._ignored = list(settings.get("ignore") or ())

    def add_aliases(self, rename: Rename) -> None:
        self._targets = _with_aliases(self._targets, rename)
        self._ignored = _with_aliases(self._ignored, rename)

    def _scheme_of(self, layer_name: str) -> Scheme | None:
        # Imported late, because it loads torch and transformers, and lmdeploy does not install it.
        from compressed_tensors.utils.match import match_name

        def is_in(patterns: list[str]) -> bool:
            # A pattern may also be a class name, and every layer that is asked about is a Linear.
            return any(pattern == "Linear" or match_name(layer_name, pattern) for pattern in patterns)

        return Int8Scheme() if is_in(self._targets) and not is_in(self._ignored) else None


class _ModelSlim(Checkpoint):
    def _read(self, settings: Mapping[str, Any]) -> None:
        for key in ("kv_cache_type", "fa_quant_type"):
            if settings.get(key):
                self._refuse_quantised_cache(f"{key}={settings[key]}")
        kinds = {
            name.removesuffix(".weight"): kind
            for name, kind in settings.items()
            if name.endswith(".weight") and kind != "FLOAT"
        }
        if others := set(kinds.values()) - {"W8A8_DYNAMIC"}:
            self._support.refuse_op(f"ModelSlim's {' and '.join(sorted(others))} linear layers")
        self._schemes = {name: Int8Scheme(has_offset=f"{name}.weight_offset" in settings) for name in kinds}
        self._biased = {name.removesuffix(".bias") for name in settings if name.endswith(".bias")}

    def has_bias(self, layer_name: str) -> bool:
        return layer_name in self._biased

    def check_experts(self, layer_name: str) -> None:
        # Models name their experts' projections differently, and some experts may be left in float.
        if any(name.startswith(f"{layer_name}.") for name in self._schemes):
            self._support.refuse_op("quantised experts", layer_name)

    def add_aliases(self, rename: Rename) -> None:
        aliases = {alias: scheme for name, scheme in self._schemes.items() for alias in rename(name)}
        self._schemes = aliases | self._schemes
        self._biased = set(_with_aliases(list(self._biased), rename))

    def _scheme_of(self, layer_name: str) -> Scheme | None:
        return self._schemes.get(layer_name)


class _SmoothQuant(Checkpoint):
    """lmdeploy's format. It quantises every projection but the head, and calls the scales `scale`."""

    def _read(self, settings: Mapping[str, Any]) -> None:
        if (dtype := settings.get("quant_dtype") or "int8") != "int8":
            self._support.refuse_op(f"{dtype} linear layers")

    def add_aliases(self, rename: Rename) -> None:
        """The format lists no layers."""

    def _scheme_of(self, layer_name: str) -> Scheme | None:
        return None if layer_name.rpartition(".")[2] == "lm_head" else Int8Scheme()


_READERS: dict[str, type[Checkpoint]] = {
    "awq": _Awq,
    "compressed_tensors": _CompressedTensors,
    "modelslim": _ModelSlim,
    "smooth_quant": _SmoothQuant,
}


def _with_aliases(names: list[str], rename: Rename) -> list[str]:
    return list(dict.fromkeys([*names, *(alias for name in names for alias in rename(name))]))


def _describe(scheme: Mapping[str, Any] | None) -> str:
    """Words the weights or the inputs of a compressed-tensors group."""
    if not scheme:
        return "unquantised form"
    symmetry = "symmetric" if scheme.get("symmetric", True) else "asymmetric"
    number = "FP" if scheme.get("type") == "float" else "int"
    description = f"{symmetry} {number}{scheme.get('num_bits')} by {scheme.get('strategy')}"
    return f"dynamic {description}" if scheme.get("dynamic") else description
