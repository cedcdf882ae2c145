"""A model that thinks and then calls a tool, whatever it is asked. Each token names the next."""

import json

import numpy as np

from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.models.tokenizer import SPECIAL_IDS, VOCABULARY_SIZE, tokenizer_files

THOUGHT, TOOL, ARGUMENTS = "Let me look it up.", "weather", {"city": "Oslo"}
SCRIPT = [
    *("<think>", "Let me ", "look it up.", "</think>", "<tool_call>"),
    *(f'\n{{"name": "{TOOL}"', ', "arguments": ', json.dumps(ARGUMENTS), "}\n", "</tool_call>"),
]


def scripted_checkpoint():
    size = VOCABULARY_SIZE + 64
    config, weights = architectures.qwen3()
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name][:] = 0
    weights["model.norm.weight"][:] = 1
    # Channel n stands for the n-th token of the script, and channel 0 for any other token.
    embedding, head = np.zeros((2, size, config["hidden_size"]), np.float16)
    ids = range(VOCABULARY_SIZE, VOCABULARY_SIZE + len(SCRIPT))
    embedding[:VOCABULARY_SIZE, 0] = embedding[ids, range(1, len(ids) + 1)] = 1
    head[[*ids, SPECIAL_IDS["<|im_end|>"]], range(len(ids) + 1)] = 2
    weights |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    files = tokenizer_files()
    added = files["tokenizer.json"]["added_tokens"]
    added += [
        added[0] | {"id": id_, "content": text, "special": False}
        for id_, text in zip(ids, SCRIPT, strict=True)
    ]
    return custom_checkpoint("scripted", config | {"vocab_size": size}, weights, files)
