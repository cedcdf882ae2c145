"""Drafters for the tiny checkpoints. They are seldom right, because the models depend on their context."""

from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN, base_config
from tests.engines.harness.models.drafters import hybrid_mtp, mtp
from tests.engines.harness.models.drafters.separate import dflash
from tests.engines.harness.models.tokenizer import VOCABULARY_SIZE
from tests.engines.harness.models.weights import Weights
from tests.engines.vllm_tests.groups import test_deepseek_v4


def separate(method, hidden):
    """Returns the folder of a drafter for a model of that width, or None if there is none."""
    if method != "eagle3":
        return dflash() if method == "dflash" and hidden == HIDDEN else None
    sizes = {
        "hidden_size": hidden,
        "num_hidden_layers": 1,
        "head_dim": 128,
        "draft_vocab_size": VOCABULARY_SIZE,
    }
    layers = {"eagle_aux_hidden_state_layer_ids": [1, 2], "num_aux_hidden_states": 2}
    config, weights = base_config("LlamaForCausalLMEagle3", "llama", **sizes, **layers), Weights()
    for part, outputs in {"q": 512, "k": 256, "v": 256}.items():
        weights.linear(f"midlayer.self_attn.{part}_proj", outputs, 2 * hidden)
    weights.linear("midlayer.self_attn.o_proj", hidden, 512)
    weights.gated("midlayer.mlp", hidden, config["intermediate_size"])
    for norm in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
        weights.norm(f"midlayer.{norm}", hidden)
    weights.norm("norm", hidden)
    weights.linear("fc", hidden, 2 * hidden)
    weights.linear("lm_head", VOCABULARY_SIZE, hidden)
    return custom_checkpoint("drafter", config, weights)


def mtp_module(architecture, weights, config):
    """Returns the tensors of one module."""
    if architecture.startswith("DeepseekV4"):
        drafting = dict(weights)
        test_deepseek_v4.add_drafter(drafting)
        module = {name: x for name, x in drafting.items() if name not in weights}
    elif architecture.startswith("Qwen"):
        module = hybrid_mtp.module(weights, config["hidden_size"])
    else:
        known = architecture if architecture in mtp.NAMES else "DeepseekV3ForCausalLM"
        module = mtp.module(known, weights, config, 0)
    return {name: x.clone() for name, x in module.items()}
