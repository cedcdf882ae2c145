"""A whole model with random weights on the op contracts, which decodes one sequence without an engine."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.card.card import Card
from benchmarks.card.ops import attention_spec, experts_spec, new_caches
from benchmarks.card.shapes import Model
from dlpatch.kernels import contracts as ops


def _layer_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    stack, width = (model.experts,) * bool(model.experts), model.heads * model.head_dim
    return {
        "qkv": (width + 2 * model.kv_heads * model.head_dim, model.hidden),
        "output": (model.hidden, width),
        "gate_up": (*stack, 2 * model.inner, model.hidden),
        "down": (*stack, model.hidden, model.inner),
        **({"router": (model.experts, model.hidden)} if model.experts else {}),
    }


def cut_to_fit(card: Card, model: Model) -> Model:
    """Returns the model with as many of its layers as the card has room for."""
    card.context.device.empty_cache()
    room = 0.9 * card.context.device.memory()[0] / card.dtype.itemsize - model.vocabulary * model.hidden
    of_layer = sum(torch.Size(shape).numel() for shape in _layer_shapes(model).values())
    return replace(model, layers=max(1, min(model.layers, int(room // of_layer))))


class Decoder:
    def __init__(self, card: Card, model: Model) -> None:
        self._card, self._model = card, model
        self._batch, blocks = card.step([(card.plan.model_context - 1, 1)])
        self._layers = [
            {name: card.weight(*shape) for name, shape in _layer_shapes(model).items()}
            for _ in range(model.layers)
        ]
        self._caches = [new_caches(card, model, blocks) for _ in self._layers]
        # It is the embedding too.
        self._head = card.weight(model.vocabulary, model.hidden)

    @property
    def bytes_per_token(self) -> int:
        """The weights that one token needs."""
        weights = [weight for layer in self._layers for weight in layer.values()]
        return self._head.nbytes + sum(
            w[: self._model.top_k if w.ndim == 3 else None].nbytes for w in weights
        )

    def seconds_per_token(self, build: Callable) -> float:
        """Times steps on the ops of `build`. As in an engine, they go through graphs if the ops allow it."""
        card, steps = self._card, self._card.plan.repeats
        graphs = card.context.decode_graphs(
            self._forward(build),
            max_batch=1,
            max_blocks=self._batch.block_table.shape[1],
            block_size=card.block_size,
            spare_block=0,
        )
        token = torch.zeros(1, dtype=torch.long, device=card.device)

        def decode() -> None:
            for _ in range(steps):
                token.copy_(graphs(self._batch, token).argmax(-1))

        # The first step warms up, and the second is captured.
        for _ in range(2):
            graphs(self._batch, token)
        return card.seconds(decode) / steps

    def _forward(self, build: Callable) -> Callable[[ops.Batch, Tensor], Tensor]:
        card, model = self._card, self._model
        dtype, dim = card.dtype, model.head_dim
        add_norm = build(ops.AddRmsNorm, ops.NormSpec(dtype=dtype, size=model.hidden, eps=1e-6))
        head_norm = build(ops.RmsNorm, ops.NormSpec(dtype=dtype, size=dim, eps=1e-6))
        rotate = build(ops.Rotary, ops.RotarySpec(dtype=dtype, head_dim=dim, rotary_dim=dim))
        write = build(ops.CacheWrite, ops.CacheSpec(dtype=dtype, kv_heads=model.kv_heads, head_dim=dim))
        attend = build(ops.PagedAttention, attention_spec(card, model))
        if model.experts:
            routing = ops.RoutingSpec(dtype=dtype, experts=model.experts, top_k=model.top_k, renormalize=True)
            route, experts = build(ops.MoeRouting, routing), build(ops.Experts, experts_spec(card, model))
        else:
            activate = build(ops.GatedActivation, ops.ActivationSpec(dtype=dtype, size=model.inner))
        ones, angles = card.normal(model.hidden).fill_(1), card.normal(1, dim // 2)
        cos, sin, head_ones = angles.cos(), angles.sin(), card.normal(dim).fill_(1)

        def linear(x: Tensor, weight: Tensor) -> Tensor:
            spec = ops.LinearSpec(dtype=dtype, in_features=weight.shape[1], out_features=len(weight))
            return build(ops.Linear, spec)(x, weight)

        def forward(batch: ops.Batch, token: Tensor) -> Tensor:
            x = self._head[token]
            residual = torch.zeros_like(x)
            for layer, caches in zip(self._layers, self._caches, strict=True):
                x, residual = add_norm(x, residual, ones)
                heads = linear(x, layer["qkv"]).unflatten(1, (-1, dim))
                query, key, value = heads.split([model.heads, model.kv_heads, model.kv_heads], 1)
                query, key = rotate(head_norm(query, head_ones), head_norm(key, head_ones), cos, sin)
                write(key, value, *caches, batch)
                x = linear(attend(query, key, value, *caches, batch).flatten(1), layer["output"])
                x, residual = add_norm(x, residual, ones)
                if model.experts:
                    x = experts(x, *route(linear(x, layer["router"])), layer["gate_up"], layer["down"])
                else:
                    x = linear(activate(linear(x, layer["gate_up"])), layer["down"])
            return linear(add_norm(x, residual, ones)[0], self._head)

        return forward
