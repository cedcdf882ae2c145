"""A diffusion model, a memory model and a model rounded to FP8, each with what it must answer."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np

from tests.engines.harness.checks import compare, reference
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.harness.models.tokenizer import ANSWER_IDS
from tests.engines.harness.storage import cache_folder, content_key, stored

# lmdeploy has this id in its code.
MASK = 151669
BLOCK = 4
SHARE_OF_MEMORY = 0.4
_CONFIG_CLASS = """from transformers import Qwen3Config


class SDARConfig(Qwen3Config):
    model_type = "sdar"
"""


@cache
def sdar():
    """Qwen3 as SDAR publishes it, with a config class of its own. The ids up to the mask are never chosen."""
    config, weights = architectures.qwen3()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        table, weights[name] = weights[name], np.zeros((MASK + 3, config["hidden_size"]), np.float16)
        weights[name][: len(table)] = table
    # A mask is faint, so that its token depends on what it attends to.
    weights["model.embed_tokens.weight"][MASK] = 0.1 * weights["model.embed_tokens.weight"][7]
    weights["lm_head.weight"][np.setdiff1d(range(config["vocab_size"]), list(ANSWER_IDS))] = 0
    config |= {"architectures": ["SDARForCausalLM"], "model_type": "sdar", "vocab_size": MASK + 3}
    config["auto_map"] = {"AutoConfig": "configuration_sdar.SDARConfig"}
    folder = custom_checkpoint("sdar", config, weights)
    Path(folder, "configuration_sdar.py").write_text(_CONFIG_CLASS)
    return folder


@cache
def _as_qwen3(folder):
    import torch
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = json.loads(Path(folder, "config.json").read_text())
    del config["model_type"], config["auto_map"]
    return Qwen3ForCausalLM.from_pretrained(folder, config=Qwen3Config(**config), dtype=torch.float32)


def _block_logprobs(folder, tokens):
    """Returns transformers' logprobs for the last block, in which each token sees the whole of its block."""
    import torch

    blocks = torch.arange(len(tokens)) // BLOCK
    mask = torch.zeros(len(tokens), len(tokens)).masked_fill(blocks > blocks[:, None], -torch.inf)
    with torch.no_grad():
        output = _as_qwen3(folder)(
            torch.tensor([tokens]), attention_mask=mask[None, None], logits_to_keep=BLOCK
        )
    return output.logits[0].log_softmax(-1).numpy()


def shortfalls_from_left_to_right(pipeline, folder, prompt, answer):
    """Returns how far each token is below the best for its place, while the rest of its block is masks."""
    known = [prompt + answer[:count] for count in range(len(answer))]
    rows = [_block_logprobs(folder, it + [MASK] * (BLOCK - len(it) % BLOCK))[len(it) % BLOCK] for it in known]
    return compare.shortfall(np.stack(rows), answer)


def surest_first(pipeline, folder, prompt, count):
    """Returns the greedy answer if each step fills the mask of whose token the model is surest."""
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count:
        tokens += [MASK] * (BLOCK - len(tokens) % BLOCK)
        while masks := [place for place in range(-BLOCK, 0) if tokens[place] == MASK]:
            logprobs = _block_logprobs(folder, tokens)
            place = max(masks, key=lambda each: logprobs[each].max())
            tokens[place] = int(logprobs[place].argmax())
    return tokens[len(prompt) :][:count]


@cache
def memory_model():
    """One of its layers has a window, and its head is its own though its config ties it."""
    config, weights = architectures.qwen2()
    config |= {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    config |= {"layer_types": ["full_attention", "sliding_attention"], "tie_word_embeddings": True}
    weights["lm_head.weight"] = np.roll(weights["lm_head.weight"], 1, 0)
    return custom_checkpoint("memory", config, weights)


def with_memory(**more):
    return {
        "memory_model_path": memory_model(),
        "adaptive_router": False,
        "lambda_value": SHARE_OF_MEMORY,
    } | more


def assert_mixed(answers, dtype):
    """Checks (prompt, completion) pairs against the mixture of Qwen3 and the memory model."""
    base, below, errors = checkpoint("qwen3"), [], []
    for prompt, answer in answers:
        own, remembered = (reference.logprobs(each, prompt, answer.tokens) for each in (base, memory_model()))
        expected = np.logaddexp(own + np.log1p(-SHARE_OF_MEMORY), remembered + np.log(SHARE_OF_MEMORY))
        below += list(compare.shortfall(expected, answer.tokens))
        errors += list(compare.logprob_errors(expected, answer))
    compare.assert_best(base, below, dtype)
    compare.assert_close(base, errors, dtype)


def rounded_to_fp8(folder, projections=r"\.layers\..*_proj\w*(\.weight)?$", powers_of_two=False):
    """Returns a copy of the checkpoint in which each block of these matrices holds only values of FP8."""
    import torch
    from safetensors.torch import load_file, save_file

    def write(copy):
        weights = load_file(shutil.copytree(folder, copy) / "model.safetensors")
        for name in filter(re.compile(projections).search, weights):
            weights[name] = weights[name].float()
            for matrix in weights[name].view(-1, *weights[name].shape[-2:]):
                for block in (block for rows in matrix.split(128) for block in rows.split(128, 1)):
                    scale = block.abs().max() / 448
                    scale = 2 ** scale.log2().ceil() if powers_of_two else scale
                    block.copy_((block / scale).to(torch.float8_e4m3fn).float() * scale)
        save_file(weights, copy / "model.safetensors", {"format": "pt"})

    return str(
        stored(cache_folder() / "models" / f"tiny-{content_key(folder, projections, powers_of_two)}", write)
    )
