"""DeepSeek-V3.2 and GLM-5 with an MTP layer, quantised as their published checkpoints are."""

from dataclasses import dataclass

import numpy as np

from tests.engines.harness.models import architectures
from tests.engines.harness.models.quantised import FP8_BLOCK
from tests.engines.harness.models.quantised import modelslim as slim
from tests.engines.harness.models.quantised.int8_cache import Int8Cache
from tests.engines.harness.models.quantised.recipe import Recipe
from tests.engines.harness.models.quantised.small_formats import Fp8

HEADS, SIZE = 16, 128


def deepseek_v32():
    config, weights = architectures.deepseek_mtp(inner=256)
    for index in range(config["num_hidden_layers"] + 1):
        indexer = f"model.layers.{index}.self_attn.indexer"
        weights.linear(f"{indexer}.wq_b", HEADS * SIZE, config["q_lora_rank"])
        weights.linear(f"{indexer}.wk", SIZE, config["hidden_size"])
        weights.linear(f"{indexer}.weights_proj", HEADS, config["hidden_size"])
        weights.norm(f"{indexer}.k_norm", SIZE, bias=True)
    names = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
    return config | names | {"index_n_heads": HEADS, "index_head_dim": SIZE, "index_topk": 32}, weights


def glm5():
    config, weights = deepseek_v32()
    names = {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}, "rope_interleave": True}
    kept = {key: value for key, value in config.items() if key not in ("rope_scaling", "rope_theta")}
    # transformers' norms of the latents have this epsilon, whatever the config says.
    return kept | names | rope | {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-6}, weights


def with_rounded_caches(checkpoint, index=False, latent=False):
    """Takes and returns a recipe's result. transformers then rounds those caches."""
    config, weights, files, *rest = checkpoint
    description = next(content for name, content in files.items() if "description" in name)
    named = [key.removesuffix(".quant_type") for key in description if key.endswith(".indexer.quant_type")]
    every = [key.removesuffix(".k_norm.bias") for key in weights if key.endswith(".indexer.k_norm.bias")]
    rounded = {"indexers": (named or every) if index else [], "latent": latent}
    return config | {"rounded_caches": rounded}, weights, files, *rest


class _WithIndexers(Recipe):
    def schemes_by_layer(self, weights):
        layers = [
            name.removesuffix(".weight") for name in weights if name.endswith(("wq_b.weight", "wk.weight"))
        ]
        return super().schemes_by_layer(weights) | {name: self.scheme_of(name) for name in layers}


@dataclass(frozen=True)
class _Int8IndexerCache(Int8Cache):
    def finish(self, draft):
        indexers = [name.removesuffix(".wk.weight") for name in draft.weights if name.endswith(".wk.weight")]
        rotation = np.roll(np.eye(SIZE, dtype=np.float32), 1, 0)
        draft.weights |= {f"{name}.{part}_rot": rotation for name in indexers for part in "qk"}
        config, weights, files, *rest = super().finish(draft)
        keys = ["indexer_quant_type", *(f"{name}.quant_type" for name in indexers)]
        files[next(name for name in files if "description" in name)] |= dict.fromkeys(keys, "INT8_DYNAMIC")
        return config, weights, files, *rest


@dataclass(frozen=True)
class _IndexerByToken(slim.ModelSlim):
    """ModelSlim's recipes for GLM-5 leave out the indexers of the first layers, and of the MTP layer."""

    def finish(self, draft):
        config, weights, files, *rest = super().finish(draft)
        keys = "indexer_quant_type", "model.layers.1.self_attn.indexer.quant_type"
        files[next(name for name in files if "description" in name)] |= dict.fromkeys(keys, "INT8_DYNAMIC")
        return config, weights, files, *rest


_MODELSLIM = {
    r".*(kv_b_proj|\.wk|weights_proj)": None,
    ".*self_attn.*": slim.W8A8,
    r".*layers\.1\..*\.experts\..*": slim.W4A8,
    ".*": slim.W8A8_DYNAMIC,
}
MODELSLIM = _WithIndexers(slim.ModelSlim(), deepseek_v32, _MODELSLIM)
#: The same weights, with scales for an int8 cache that would change the answers.
MODELSLIM_C8 = _WithIndexers(_Int8IndexerCache(by_head=True), deepseek_v32, _MODELSLIM)
FP8 = _WithIndexers(Fp8(), deepseek_v32, {".*weights_proj": None, ".*": FP8_BLOCK})

_FLOAT_IN_GLM5 = {r".*(kv_b_proj|\.wk|weights_proj)|.*layers\.2\..*": None}
GLM5_W8A8C8 = _WithIndexers(
    _IndexerByToken(), glm5, _FLOAT_IN_GLM5 | {".*self_attn.*": slim.W8A8, ".*": slim.W8A8_DYNAMIC}
)
GLM5_W4A8C8 = _WithIndexers(
    _IndexerByToken(), glm5, _FLOAT_IN_GLM5 | {r".*\.experts\..*": slim.W4A8, ".*": slim.W8A8_DYNAMIC}
)
#: No layer of these rounds its inputs, which would hide the caches' errors.
GLM5_W8A16C8 = _WithIndexers(_IndexerByToken(), glm5, _FLOAT_IN_GLM5 | {".*": slim.W8A16})
DEEPSEEK_W8A16 = _WithIndexers(slim.ModelSlim(), deepseek_v32, _FLOAT_IN_GLM5 | {".*": slim.W8A16})
