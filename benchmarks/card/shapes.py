"""The models and steps that are measured."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Model:
    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    #: The width of the MLP, or of one expert.
    inner: int
    experts: int = 0
    top_k: int = 0
    head_dim: int = 128
    vocabulary: int = 151936


@dataclass(frozen=True)
class Plan:
    models: tuple[Model, ...]
    #: Each timing goes through this many bytes, so that no cache of the card can hold them.
    working_set: int = 1 << 30
    batches: tuple[int, ...] = (1, 8)
    #: The cached tokens of each sequence, for attention alone and for the whole model.
    context: int = 16384
    model_context: int = 512
    prompt: int = 4096
    repeats: int = 10


# The shapes of Qwen3-8B and Qwen3-30B-A3B.
_DENSE = Model("8B", layers=36, hidden=4096, heads=32, kv_heads=8, inner=12288)
_MIXTURE = Model("30B-A3B", layers=48, hidden=2048, heads=32, kv_heads=4, inner=768, experts=128, top_k=8)
REAL = Plan((_DENSE, _MIXTURE))

_TOY = Model("toy", layers=1, hidden=64, heads=2, kv_heads=1, inner=32, head_dim=16, vocabulary=64)
TOY = Plan(
    (_TOY, replace(_TOY, name="toy mixture", experts=4, top_k=2)),
    working_set=1 << 12,
    batches=(1, 2),
    context=40,
    model_context=20,
    prompt=24,
    repeats=1,
)
