"""The benchmark's models, in the formats that the contenders load."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file, save_file

from tests.engines.harness.models import checkpoint

LARGE_SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 15,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
GROUP = 64  # SmolLM2's width, 576, is no multiple of the usual 128


def _read(source: Path) -> tuple[dict, dict]:
    return json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")


def _write(source: Path, target: Path, config: dict, weights: dict) -> None:
    target.mkdir()
    for path in source.glob("tokenizer*.json"):
        shutil.copyfile(path, target / path.name)
    (target / "config.json").write_text(json.dumps(config))
    save_file(weights, target / "model.safetensors", {"format": "pt"})


def _random_large(source: Path, target: Path) -> None:
    config, _ = _read(source)
    config |= LARGE_SHAPE
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer = {
        **{f"self_attn.{name}_proj": (hidden if name in "qo" else keys, hidden) for name in "qkvo"},
        **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    weights = {
        f"model.{name}.weight": torch.empty(shape).normal_(len(shape) == 1, 0.02).bfloat16()
        for name, shape in shapes.items()
    }
    _write(source, target, config, weights)


def _to_w8a8(weight: torch.Tensor) -> dict:
    scale = weight.abs().amax(1, keepdim=True) / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}


def _to_awq(weight: torch.Tensor) -> dict:
    def pack(levels: torch.Tensor) -> torch.Tensor:
        nibbles = levels.long().unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return (nibbles << torch.arange(0, 32, 4)).sum(-1).int().contiguous()

    groups = weight.T.unflatten(0, (-1, GROUP))
    scales = (groups.amax(1) - groups.amin(1)) / 15
    zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
    levels = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15).flatten(0, 1)
    return {"qweight": pack(levels), "qzeros": pack(zeros), "scales": scales.bfloat16().contiguous()}


_INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
_W8A8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": {**_INT8, "strategy": "channel"},
            "input_activations": {**_INT8, "strategy": "token", "dynamic": True},
        }
    },
}
_AWQ = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": GROUP, "zero_point": True}


def _quantised(convert: Callable, scheme: dict, source: Path, target: Path) -> None:
    config, weights = _read(source)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        parts = convert(weights.pop(name).float())
        weights |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    _write(source, target, config | {"quantization_config": scheme}, weights)


def _gguf(dtype: torch.dtype, source: Path, target: Path) -> None:
    config, weights = _read(source)
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_dim = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp turns neighbouring pairs, not one from each half.
            weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        name = names.get_name(name, try_suffixes=[".weight"])
        if weight.dim() == 2 and dtype == torch.bfloat16:
            writer.add_tensor(
                name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(name, weight.to(dtype if weight.dim() == 2 else torch.float32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


_CONVERSIONS = {
    "w8a8": partial(_quantised, _to_w8a8, _W8A8),
    "w4a16": partial(_quantised, _to_awq, _AWQ),
    "f16.gguf": partial(_gguf, torch.float16),
    "bf16.gguf": partial(_gguf, torch.bfloat16),
}


def _made(make: Callable[[Path, Path], None], source: Path, target: Path) -> Path:
    if not target.exists():
        unfinished = target.with_name(f"unfinished-{target.name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        make(source, unfinished)
        unfinished.rename(target)
    return target


def prepare(model: str, formats: set[str], folder: Path) -> dict[str, Path]:
    """Returns the model `small` or `large` in each format. `hf` is the ordinary bfloat16 checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    source = Path(checkpoint("smollm2"))
    if model == "large":
        source = _made(_random_large, source, folder / model)
    converted = {
        name: _made(_CONVERSIONS[name], source, folder / f"{model}-{name}") for name in formats - {"hf"}
    }
    return {"hf": source, **converted}
