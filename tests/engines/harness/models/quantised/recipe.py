"""Quantises a model by a plan, and writes it in a format."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.engines.harness.models.quantised.format import Draft, Format
from tests.engines.harness.models.quantised.schemes import round_layer
from tests.engines.harness.models.storage_types import cast
from tests.engines.harness.models.weights import Weights

_LINEAR = re.compile(r"(.*(_proj|_proj_with_mqa|\.w[123]|\.gate|head))\.weight")
_NEVER_QUANTISED = re.compile(r".*(\.gate|eh_proj|head)")
_READERS = {
    "input_layernorm": r"self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)",
    "self_attn.q_a_layernorm": r"self_attn\.q_b_proj",
    "post_attention_layernorm": r"mlp\.(gate|up)_proj",
    "self_attn.v_proj": r"self_attn\.o_proj",
}


@dataclass(frozen=True)
class Recipe:
    format: Format
    #: Returns a config and numpy weights, as the functions in `architectures` do.
    model: Callable
    #: A layer gets the scheme of the first regular expression that matches its whole name. None keeps it.
    plan: dict
    #: Whether norms and projections get the biases of asymmetric smoothing.
    smoothed: bool = False
    #: The lowest and highest input of each layer. Without them, a range is made up that clamps a few inputs.
    input_ranges: dict | None = None

    @property
    def schemes(self):
        return [scheme for scheme in self.plan.values() if scheme]

    @property
    def needs(self):
        """The keys of the support tables that an engine must have for this checkpoint."""
        floats = {"fp8" if s.bits == 8 else "mxfp4" for s in self.schemes if s.kind != "int"}
        return {self.format.key, *floats}

    def precision(self, dtype):
        """Returns the key of the tolerance for an engine that runs this checkpoint in `dtype`."""
        return "int8" if any(scheme.rounds_inputs for scheme in self.schemes) else dtype

    def scheme_of(self, layer):
        if _NEVER_QUANTISED.fullmatch(layer):
            return None
        return next(scheme for pattern, scheme in self.plan.items() if re.fullmatch(pattern, layer))

    def schemes_by_layer(self, weights):
        return {match[1]: self.scheme_of(match[1]) for match in map(_LINEAR.fullmatch, weights) if match}

    def __call__(self, dtype="float16"):
        """Returns the config, the weights and perhaps more arguments of `custom_checkpoint`."""
        config, weights, schemes, layers = self._round(dtype)
        added = weights.keys() - self.model()[1].keys() if self.smoothed else set()
        stored = {name: cast(x, "float32" if "e_score" in name else dtype) for name, x in weights.items()}
        for layer in layers:
            tensors = self.format.tensors(layer, dtype)
            stored |= {f"{layer.name}.{last}": tensor for last, tensor in tensors.items()}
        return self.format.finish(
            Draft(config | {"torch_dtype": dtype}, stored, dtype, self.plan, schemes, added)
        )

    def dequantised(self, dtype="float16"):
        """Returns the config and the float32 weights that the checkpoint stands for."""
        config, weights, _, layers = self._round(dtype)
        weights |= {f"{layer.name}.weight": layer.values for layer in layers}
        return config | {"torch_dtype": "float32"}, weights

    def _round(self, dtype):
        config, weights = self.model()
        weights = {name: weight.astype(np.float32) for name, weight in weights.items()}
        if self.smoothed:
            _smooth(config, weights)
        schemes = self.schemes_by_layer(weights)
        layers = [
            round_layer(
                name,
                weights.pop(f"{name}.weight"),
                weights.get(f"{name}.bias"),
                scheme,
                self.format.scale_dtype(scheme, dtype),
                self.input_ranges and self.input_ranges[name],
            )
            for name, scheme in schemes.items()
            if scheme
        ]
        return config, weights, schemes, layers


def _smooth(config, weights):
    """Shifts each projection's input by a bias before it. Its own bias takes the shift out again."""

    def add(name, values):
        weights[f"{name}.bias"] = weights.get(f"{name}.bias", 0) + values

    shifts = Weights()
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for source, pattern in _READERS.items():
            readers = [name for name in weights if re.fullmatch(rf"{layer}\.{pattern}\.weight", name)]
            if not readers or f"{layer}.{source}.weight" not in weights:
                continue
            shifts.random(source + layer, len(weights[f"{layer}.{source}.weight"]), deviation=0.5)
            shift = shifts[source + layer].astype(np.float32)
            add(f"{layer}.{source}", shift)
            if source.endswith("v_proj"):
                heads = config["num_key_value_heads"]
                shift = shift.reshape(heads, -1).repeat(config["num_attention_heads"] // heads, 0).flatten()
            for name in readers:
                add(name.removesuffix(".weight"), -weights[name] @ shift)
