"""DeepSeek-V3.2 with an MTP layer, quantised as its published checkpoints are."""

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
