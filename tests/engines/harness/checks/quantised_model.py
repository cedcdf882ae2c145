"""Makes transformers' model of a quantised checkpoint do that checkpoint's own arithmetic."""

import json
import re
import tempfile
from functools import partial
from pathlib import Path


def is_quantised(folder) -> bool:
    config = json.loads(Path(folder, "config.json").read_text())
    return "quantization_config" in config or any(Path(folder).glob("quant_model_description*.json"))


def load_quantised(folder, load_plain):
    """`load_plain(folder)` returns the model, and the names of the tensors that it has no place for."""
    from safetensors.torch import save_file

    from tests.engines.harness.models.quantised.arithmetic import read
    from tests.engines.harness.models.quantised.int8_cache import round_caches, take_scales

    config = json.loads(Path(folder, "config.json").read_text())
    config.pop("quantization_config", None)
    config.pop("num_nextn_predict_layers", None)

    def of_the_model(named):
        """Leaves out the MTP layers."""
        numbers = {name: re.match(r"model\.layers\.(\d+)", name) for name in named}
        return {n: named[n] for n, m in numbers.items() if not m or int(m[1]) < config["num_hidden_layers"]}

    layers, tensors = map(of_the_model, read(folder))
    cache_scales = take_scales(tensors)
    plain = tensors | {f"{name}.weight": layer.weight for name, layer in layers.items()}
    plain |= {f"{name}.bias": layer.bias for name, layer in layers.items() if _has_bias(name, layer)}
    with tempfile.TemporaryDirectory() as twin:
        Path(twin, "config.json").write_text(json.dumps(config))
        save_file({name: x.float().contiguous() for name, x in plain.items()}, f"{twin}/model.safetensors")
        model, left_over = load_plain(twin)
    modules = dict(model.named_modules())
    for name in left_over:
        assert name.endswith(".bias"), f"{folder} has {name}, which its architecture lacks"
        if (owner := name.removesuffix(".bias")) not in layers:
            modules[owner].register_forward_hook(partial(_add_bias, tensors[name]))
    _bind(modules, layers)
    round_caches(modules, cache_scales)
    return model


def _has_bias(name, layer):
    # A static layer always has one, and transformers cannot load an expert's.
    return layer.bias is not None and ".experts." not in name


def _add_bias(bias, module, inputs, output):
    return output + bias.to(output.dtype)


def _bind(modules, layers):
    experts = {}
    for name, layer in layers.items():
        if name in modules:
            modules[name].forward = layer
            modules[name].weight.data = modules[name].weight.new_empty(0)
        else:
            # transformers 5 keeps a layer's experts in one module.
            prefix, index, part = re.fullmatch(r"(.*)\.\w+\.experts\.(\d+)\.(\w+)", name).groups()
            part = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(part, part)
            experts.setdefault(f"{prefix}.mlp.experts", {})[int(index), part] = layer
    for name, parts in experts.items():
        modules[name].forward = partial(_experts, parts, modules[name].act_fn)


def _experts(parts, activation, x, chosen, weights):
    result = x.new_zeros(x.shape)
    for expert in chosen.unique().tolist():
        tokens, place = (chosen == expert).nonzero(as_tuple=True)
        inner = activation(parts[expert, "gate_proj"](x[tokens])) * parts[expert, "up_proj"](x[tokens])
        result[tokens] += (parts[expert, "down_proj"](inner) * weights[tokens, place, None]).to(x.dtype)
    return result
