"""Drafters in checkpoints of their own, for the model `predictable()`."""

from functools import cache

import numpy as np

from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN, base_config
from tests.engines.harness.models.tokenizer import ANSWER_IDS, VOCABULARY_SIZE
from tests.engines.harness.models.weights import to_16_bits

HEAD = 128
MASK_TOKEN = 7
_DRAFTER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": HEAD}
_IDENTITY = np.eye(HIDDEN, dtype=np.float32)


def damped(context_weight):
    config, weights = architectures.qwen3()
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = to_16_bits(weights[name] * context_weight)
    return config, weights


@cache
def predictable(context_weight=0.08):
    """A model whose next token depends mostly, but not only, on the last one."""
    return custom_checkpoint("predictable", *damped(context_weight))


def _layer(name, inputs=HIDDEN, **projections):
    """A layer that does nothing but what `projections` make its attention do."""
    weights = {f"{name}.mlp.{part}_proj.weight": np.zeros((512, HIDDEN)) for part in ("gate", "up")}
    weights[f"{name}.mlp.down_proj.weight"] = np.zeros((HIDDEN, 512))
    for part in "qkvo":
        zeros = np.zeros((HIDDEN, HIDDEN if part == "o" else inputs))
        weights[f"{name}.self_attn.{part}_proj.weight"] = projections.get(part, zeros)
    return weights | {f"{name}.post_attention_layernorm.weight": np.ones(HIDDEN)}


def _save(config, weights):
    return custom_checkpoint(
        "drafter", config, {name: to_16_bits(np.ascontiguousarray(x)) for name, x in weights.items()}
    )


def eagle():
    """It guesses from the last token's embedding."""
    final_norm = np.diag(damped(1)[1]["model.norm.weight"])
    weights = _layer("layers.0") | {"fc.weight": np.hstack([final_norm, 0 * _IDENTITY])}
    return _save(base_config("LlamaForCausalLM", "llama", **_DRAFTER), weights)


def eagle3(is_misled=False):
    """Each token attends to itself in the cache, so its drafts are right only if slots and lengths are.

    A misled one likes best a token that no answer has, so that only a tree's other branches can be right.
    """
    target = damped(1)[1]
    if is_misled:
        target["lm_head.weight"][MASK_TOKEN, 0] = 2
    of_embedding = np.hstack([_IDENTITY, 0 * _IDENTITY])
    sharp = 3 * of_embedding * (np.arange(2 * HIDDEN) > 0)
    weights = _layer("midlayer", 2 * HIDDEN, q=sharp, k=sharp, v=of_embedding, o=30 * _IDENTITY)
    weights |= {f"midlayer.{norm}.weight": np.ones(HIDDEN) for norm in ("input_layernorm", "hidden_norm")}
    weights |= {"fc.weight": np.zeros((HIDDEN, 2 * HIDDEN)), "norm.weight": target["model.norm.weight"]}
    layers = {
        "eagle_aux_hidden_state_layer_ids": [0, 1],
        "num_aux_hidden_states": 2,
        "draft_vocab_size": VOCABULARY_SIZE,
    }
    config = base_config("LlamaForCausalLMEagle3", "llama", norm_before_residual=True, **_DRAFTER, **layers)
    return _save(config, weights | {"lm_head.weight": target["lm_head.weight"]})


def dflash():
    """Each mask attends to the place two before it, and guesses two tokens on from there.

    So its first draft comes from the target's hidden states in the cache, and its second from the query.
    """
    target = {name: value.astype(np.float32) for name, value in damped(1)[1].items()}
    embeddings = target["model.embed_tokens.weight"]
    normed = embeddings / np.sqrt((embeddings**2).mean(1, keepdims=True))
    following = ((normed * target["model.norm.weight"]) @ target["lm_head.weight"].T).argmax(1)
    answers = list(ANSWER_IDS)
    one_step = np.linalg.lstsq(normed[answers], embeddings[following[answers]], rcond=None)[0].T
    weights = _layer("layers.0", v=_IDENTITY, o=30 * one_step)
    angles, attention = 2 * 10000.0 ** (-np.arange(0, HEAD, 2) / HEAD), "layers.0.self_attn"
    weights[f"{attention}.q_proj.bias"] = np.tile([*np.cos(0 * angles), *np.sin(0 * angles)], 2)
    weights[f"{attention}.k_proj.bias"] = np.tile([*np.cos(angles), *np.sin(angles)], 2)
    weights |= {f"{attention}.{part}_proj.bias": np.zeros(HIDDEN) for part in "vo"}
    weights |= {f"{attention}.{part}_norm.weight": np.full(HEAD, 6) for part in "qk"}
    weights |= {f"{norm}.weight": np.ones(HIDDEN) for norm in ("layers.0.input_layernorm", "hidden_norm")}
    weights |= {"fc.weight": _IDENTITY, "norm.weight": target["model.norm.weight"]}
    settings = {
        "dflash_config": {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0]},
        "attention_bias": True,
    }
    return _save(base_config("DFlashDraftModel", "qwen3", **_DRAFTER, **settings), weights)


def drafter(method):
    """Returns the folder of the method's drafter."""
    makers = {"eagle": eagle, "eagle3": eagle3, "dflash": dflash, "draft_model": lambda: predictable(0.04)}
    return makers[method]()
