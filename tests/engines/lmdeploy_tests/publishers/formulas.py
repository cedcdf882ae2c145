"""What CogVLM2 and GLM-4V-9B compute, in plain torch. transformers has neither.

In both, an image is a mark, its patches and another mark, and the patches share one position.
"""

import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.engines.lmdeploy_tests.publishers.checkpoints import PATCH_SIZE, TOWER_HEADS

HEAD_SIZE, LAYERS = 128, 2


class Model:
    def __init__(self, folder):
        self.weights = {name: x.float() for name, x in load_file(f"{folder}/model.safetensors").items()}

    def logits(self, tokens, images):
        """`images` has the start of each image among the tokens, and its normalised pixels."""
        hidden = self.weights[f"{self.embedding}.weight"][tokens]
        steps, in_image = torch.ones(len(tokens)), torch.zeros(len(tokens), 1, dtype=torch.bool)
        for start, pixels in images:
            features = self.tower(pixels[None]) / self.scaling
            stop = start + len(features)
            hidden[start:stop], steps[start + 2 : stop - 1], in_image[start:stop] = features, 0, True
        is_vision = in_image & in_image.roll(-1)
        for index in range(LAYERS):
            hidden = self.layer(index, hidden, steps.cumsum(0) - 1, is_vision)
        return self.linear(self.head, self.rms_norm(self.last_norm, hidden))

    def pair(self, name):
        return self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")

    def linear(self, name, x):
        return functional.linear(x, *self.pair(name))

    def rms_norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], 1e-6)

    def layer_norm(self, name, x, eps=1e-6):
        return functional.layer_norm(x, x.shape[-1:], *self.pair(name), eps)

    def gated(self, name, x, parts=("gate_proj", "up_proj", "down_proj")):
        gate, up, down = (f"{name}.{part}" for part in parts)
        return self.linear(down, functional.silu(self.linear(gate, x)) * self.linear(up, x))

    def attend(self, qkv, positions):
        query, key, value = qkv.unflatten(1, (-1, HEAD_SIZE)).transpose(0, 1).split([4, 2, 2])
        query, key = self.rotate(query, positions), self.rotate(key, positions)
        output = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.transpose(0, 1).flatten(1)

    def tower(self, pixels):
        name, weights = self.vision, self.weights
        patches = functional.conv2d(pixels, *self.pair(f"{name}.patch_embedding.proj"), stride=PATCH_SIZE)
        x = torch.cat((weights[f"{name}.patch_embedding.cls_embedding"], patches[0].flatten(1).T))
        x = x + weights[f"{name}.patch_embedding.position_embedding.weight"]
        layer = f"{name}.transformer.layers.0"
        qkv = self.linear(f"{layer}.attention.query_key_value", x).unflatten(1, (3, TOWER_HEADS, -1))
        seen = functional.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3)).transpose(0, 1).flatten(1)
        x = x + self.layer_norm(f"{layer}.input_layernorm", self.linear(f"{layer}.attention.dense", seen))
        fed = self.linear(f"{layer}.mlp.fc2", functional.gelu(self.linear(f"{layer}.mlp.fc1", x)))
        x = x + self.layer_norm(f"{layer}.post_attention_layernorm", fed)
        x = functional.conv2d(x[1:].T.reshape(patches.shape), *self.pair(f"{name}.conv"), stride=2)
        x = self.linear(f"{name}.linear_proj.linear_proj", x[0].flatten(1).T)
        x = functional.gelu(self.layer_norm(f"{name}.linear_proj.norm1", x, 1e-5))
        x = self.gated(f"{name}.linear_proj", x, ("gate_proj", "dense_h_to_4h", "dense_4h_to_h"))
        return torch.cat((weights[f"{name}.boi"][0], x, weights[f"{name}.eoi"][0]))


def _turned(real, imaginary, positions, base):
    size = real.shape[-1]
    angles = positions[:, None] * base ** -(torch.arange(size) / size)
    return torch.view_as_real(torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles))


class CogVlm2(Model):
    embedding, last_norm, head, vision = "model.embed_tokens", "model.norm", "lm_head", "model.vision"
    scaling = 1

    def rotate(self, x, positions):
        return _turned(*x.chunk(2, -1), positions, 500_000).transpose(-1, -2).flatten(-2)

    def layer(self, index, hidden, positions, is_vision):
        def by_expert(apply, name, x):
            vision, language = (apply(f"{layer}.{name.format(each)}", x) for each in ("vision", "language"))
            return torch.where(is_vision, vision, language)

        layer = f"model.layers.{index}"
        normed = self.rms_norm(f"{layer}.input_layernorm", hidden)
        seen = self.attend(by_expert(self.linear, "self_attn.{}_expert_query_key_value", normed), positions)
        hidden = hidden + by_expert(self.linear, "self_attn.{}_expert_dense", seen)
        normed = self.rms_norm(f"{layer}.post_attention_layernorm", hidden)
        return hidden + by_expert(self.gated, "mlp.{}_mlp", normed)


class Glm4v(Model):
    embedding, last_norm = "transformer.embedding.word_embeddings", "transformer.encoder.final_layernorm"
    head, vision, scaling = "transformer.output_layer", "transformer.vision", 2

    def rotate(self, x, positions):
        turning, rest = x.chunk(2, -1)
        return torch.cat(
            (_turned(turning[..., ::2], turning[..., 1::2], positions, 1e4).flatten(-2), rest), -1
        )

    def layer(self, index, hidden, positions, is_vision):
        layer = f"transformer.encoder.layers.{index}"
        normed = self.rms_norm(f"{layer}.input_layernorm", hidden)
        seen = self.attend(self.linear(f"{layer}.self_attention.query_key_value", normed), positions)
        hidden = hidden + self.linear(f"{layer}.self_attention.dense", seen)
        normed = self.rms_norm(f"{layer}.post_attention_layernorm", hidden)
        gate, up = self.linear(f"{layer}.mlp.dense_h_to_4h", normed).chunk(2, -1)
        return hidden + self.linear(f"{layer}.mlp.dense_4h_to_h", functional.silu(gate) * up)


class InternVl:
    """transformers has this one, in another layout."""

    def __init__(self, folder):
        from transformers import InternVLForConditionalGeneration

        self.model = InternVLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)

    def logits(self, tokens, images):
        pixels = torch.cat([tiles for _, tiles in images]) if images else None
        return self.model(input_ids=torch.tensor([tokens]), pixel_values=pixels).logits[0]
