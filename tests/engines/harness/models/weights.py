"""Random weights under the names that published checkpoints use."""

import zlib

import numpy as np

from tests.engines.harness.models.tokenizer import ANSWER_IDS, VOCABULARY_SIZE


class Weights(dict):
    """Float16 arrays whose values bfloat16 holds too, so that every dtype runs the same model.

    Biases and norms are noisy: zeros and ones would hide a kernel that drops them.
    """

    def random(self, name, *shape, deviation, mean=0.0):
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(mean, deviation, shape)
        self[name] = to_16_bits(values)

    def linear(self, name, outputs, inputs, bias=False, gain=1.0):
        self.random(f"{name}.weight", outputs, inputs, deviation=gain / inputs**0.5)
        self[f"{name}.weight"][:, 0] = 0  # keeps the high channel of `decoder` from drowning the others
        if bias:
            self.random(f"{name}.bias", outputs, deviation=0.1)

    def norm(self, name, size, bias=False, gain=1.0):
        self.random(f"{name}.weight", size, mean=gain, deviation=0.2 * gain)
        if bias:
            self.random(f"{name}.bias", size, deviation=0.2)

    def gated(self, name, hidden, inner, parts=("gate_proj", "up_proj", "down_proj"), bias=False):
        gate, up, down = parts
        self.linear(f"{name}.{gate}", inner, hidden, bias)
        self.linear(f"{name}.{up}", inner, hidden, bias)
        self.linear(f"{name}.{down}", hidden, inner, bias)

    def decoder(self, config):
        """Add all but attention and feed-forward weights, and return the prefix of each layer."""
        hidden = config["hidden_size"]
        self.random("model.embed_tokens.weight", VOCABULARY_SIZE, hidden, deviation=1.0)
        self.norm("model.norm", hidden)
        self.linear("lm_head", VOCABULARY_SIZE, hidden, gain=2.5)
        # One channel is always high, and holds down all but the words: no answer ends early or splits a
        # character. Whitespace comes last, since a JSON grammar would allow it without end.
        self["model.embed_tokens.weight"][:, 0] = 14
        self["model.norm.weight"][0] = 1
        self["lm_head.weight"][:, 0] = -8
        self["lm_head.weight"][list(b" \t\r\n"), 0] = -16
        self["lm_head.weight"][ANSWER_IDS, 0] = 0
        layers = [f"model.layers.{index}" for index in range(config["num_hidden_layers"])]
        for layer in layers:
            self.norm(f"{layer}.input_layernorm", hidden)
            self.norm(f"{layer}.post_attention_layernorm", hidden)
        return layers

    def attention(self, name, config, qkv_bias=False, output_bias=False, head_norms=False):
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        size = config.get("head_dim", hidden // heads)
        shared = config["num_key_value_heads"] * size
        # Sharp enough that the answer depends on which tokens attention sees, and on its scale.
        self.linear(f"{name}.q_proj", heads * size, hidden, qkv_bias, gain=3.0)
        self.linear(f"{name}.k_proj", shared, hidden, qkv_bias)
        self.linear(f"{name}.v_proj", shared, hidden, qkv_bias)
        self.linear(f"{name}.o_proj", hidden, heads * size, output_bias, gain=3.0)
        if head_norms:
            self.norm(f"{name}.q_norm", size, gain=2.2)
            self.norm(f"{name}.k_norm", size)


def to_16_bits(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + 0x8000) & 0xFFFF0000).view(np.float32).astype(np.float16)
