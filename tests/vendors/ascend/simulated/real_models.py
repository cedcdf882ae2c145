"""The sizes in real models' configurations, and the steps that serve them."""

from dataclasses import dataclass, replace

from hypothesis import strategies as st

MAX_CONTEXT = 131072
CACHE_BYTES = 64 * 2**30


@dataclass(frozen=True)
class Config:
    """One model, or one rank's share of it."""

    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    #: Of a dense layer, or of one expert.
    intermediate: int
    vocabulary: int
    window: int | None = None
    soft_cap: float | None = None
    experts: int = 0
    top_k: int = 0
    #: How many groups of experts there are, and how many are kept.
    groups: tuple[int, int] = (1, 1)
    #: The latent and rope sizes of latent attention.
    latent: tuple[int, int] | None = None

    def shares(self):
        """Lists what a rank holds under each tensor parallelism that divides the model."""
        return [
            replace(
                self,
                name=f"{self.name}/{ranks}",
                heads=self.heads // ranks,
                kv_heads=max(1, self.kv_heads // ranks),
                intermediate=self.intermediate // ranks,
            )
            for ranks in (1, 2, 4, 8, 16)
            if self.heads % ranks == 0 and max(self.kv_heads, ranks) % min(self.kv_heads, ranks) == 0
        ]


MODELS = [
    Config("Llama-2-13B", 40, 5120, 40, 40, 128, 13824, 32000),
    Config("Llama-3.1-8B", 32, 4096, 32, 8, 128, 14336, 128256),
    Config("Llama-3.1-70B", 80, 8192, 64, 8, 128, 28672, 128256),
    Config("Llama-3.1-405B", 126, 16384, 128, 8, 128, 53248, 128256),
    Config("Llama-3.2-1B", 16, 2048, 32, 8, 64, 8192, 128256),
    Config("Llama-3.2-3B", 28, 3072, 24, 8, 128, 8192, 128256),
    Config("Mistral-7B-v0.1", 32, 4096, 32, 8, 128, 14336, 32000, window=4096),
    Config("Mistral-Large", 88, 12288, 96, 8, 128, 28672, 32768),
    Config("Mixtral-8x7B", 32, 4096, 32, 8, 128, 14336, 32000, experts=8, top_k=2),
    Config("Qwen2.5-0.5B", 24, 896, 14, 2, 64, 4864, 151936),
    Config("Qwen2.5-7B", 28, 3584, 28, 4, 128, 18944, 152064),
    Config("Qwen3-0.6B", 28, 1024, 16, 8, 128, 3072, 151936),
    Config("Qwen3-32B", 64, 5120, 64, 8, 128, 25600, 151936),
    Config("Qwen3-30B-A3B", 48, 2048, 32, 4, 128, 768, 151936, experts=128, top_k=8),
    Config("Qwen3-235B-A22B", 94, 4096, 64, 4, 128, 1536, 151936, experts=128, top_k=8),
    Config("Qwen3-Next-80B-A3B", 12, 2048, 16, 2, 256, 512, 151936, experts=512, top_k=10),
    Config("DeepSeek-V2-Lite", 27, 2048, 16, 16, 192, 1408, 102400, experts=64, top_k=6, latent=(512, 64)),
    Config(
        "DeepSeek-V3",
        61,
        7168,
        128,
        128,
        192,
        2048,
        129280,
        experts=256,
        top_k=8,
        groups=(8, 4),
        latent=(512, 64),
    ),
    Config("Kimi-K2", 61, 7168, 64, 64, 192, 2048, 163840, experts=384, top_k=8, latent=(512, 64)),
    Config("GLM-4.5-Air", 46, 4096, 96, 8, 128, 1408, 151552, experts=128, top_k=8),
    Config("Gemma-2-9B", 42, 3584, 16, 8, 256, 14336, 256000, window=4096, soft_cap=50.0),
    Config("Gemma-3-4B", 34, 2560, 8, 4, 256, 10240, 262208, window=1024),
    Config("Phi-2", 32, 2560, 32, 32, 80, 10240, 51200),
    Config("Phi-3-mini", 32, 3072, 32, 32, 96, 8192, 32064, window=2047),
    Config("Falcon-7B", 32, 4544, 71, 1, 64, 18176, 65024),
    Config("StarCoder", 40, 6144, 48, 1, 128, 24576, 49152),
]
SHARES = [share for model in MODELS for share in model.shares()]

#: How many tokens a step has.
token_counts = st.one_of(st.integers(0, 300), st.sampled_from([2048, 8192, 32768, MAX_CONTEXT]))
