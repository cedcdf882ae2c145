"""The pack that runs vLLM on the active vendor, and the features that it can lose.

The modules of `patches` and `fixes` declare its patches.
"""

from functools import cache

from dlpatch.packs.pack import Pack
from dlpatch.packs.patch import Feature

__all__ = [
    "BATCH_OVERLAP",
    "CACHE_GROUPS",
    "CONNECTORS",
    "DEEPSEEK_V4",
    "DFLASH",
    "DISAGGREGATION",
    "DRAFT_MODEL",
    "EAGLE",
    "ENCODER_DECODER",
    "EXPERTS",
    "EXPERT_BALANCING",
    "IMAGES",
    "LATENT_ATTENTION",
    "LORA",
    "MTP_MODULES",
    "NGRAMS",
    "OWN_RUNNER",
    "PIPELINES",
    "PROMPT_EMBEDDINGS",
    "RECURRENT_STATE",
    "SPARSE_ATTENTION",
    "SPECULATION",
    "STRICT_THINKING",
    "models_of",
    "pack",
]

pack = Pack("vllm", engine="vllm")

#: The releases whose own runner dlpatch drives. The frozen runner in `lean` serves those before.
OWN_RUNNER = ">=0.34"
#: The releases in which a platform plans the cache groups. Before, all layers share one block table.
CACHE_GROUPS = ">=0.35"


def _feature(name: str, *modules: str) -> Feature:
    """Declares a feature that `options.check_config` asks for."""
    return pack.feature(name, code=[f"{__package__}.{module}" for module in modules])


BATCH_OVERLAP = _feature("dual-batch overlap", "runner.overlap")
CONNECTORS = _feature(
    "KV connectors", *(f"connectors.{part}" for part in ("choice", "classes", "offloading", "views"))
)
DEEPSEEK_V4 = pack.feature(
    "DeepSeek-V4",
    entries=["vllm.models.deepseek_v4.cpu.model"],
    code=[f"{__package__}.models.deepseek_v4.{module}" for module in ("attention", "model", "parts")],
)
DISAGGREGATION = _feature(
    "disaggregation",
    *(
        f"disaggregation.{part}"
        for part in ("connector", "moving", "orders", "regions", "scheduling", "settings")
    ),
    *(f"disaggregation.{part}" for part in ("bootstrap", "layerwise", "proxy")),
)
ENCODER_DECODER = _feature("encoder-decoder models", "multimodal.cross_attention")
EXPERTS = _feature("mixtures of experts", "layers.moe", "layers.routing", "layers.expert_activations")
EXPERT_BALANCING = _feature("expert load balancing", "layers.balancing")
IMAGES = _feature(
    "images", "lean.images", "layers.towers.attention", "layers.towers.rotation", "multimodal.images"
)
LATENT_ATTENTION = _feature("latent attention", "layers.mla")
LORA = _feature("LoRA", "worker.adapters", "layers.adapted_experts")
PIPELINES = _feature("pipeline parallelism")
PROMPT_EMBEDDINGS = _feature("prompt embeddings")
RECURRENT_STATE = _feature(
    "recurrent state",
    *(
        f"layers.recurrent.{part}"
        for part in ("convolution", "delta", "kimi", "norms", "own", "scan", "states")
    ),
)
SPARSE_ATTENTION = _feature("sparse attention", "layers.sparse.attention", "layers.sparse.indexer")
STRICT_THINKING = _feature("Ergo's strict thinking")
SPECULATION = _feature("speculative decoding", "lean.drafter", "runner.drafts", "runner.lengths")
DFLASH = _feature("DFlash", "layers.dflash", "stand_ins.dflash")
DRAFT_MODEL = _feature("draft models")
EAGLE = _feature("MTP and EAGLE")
MTP_MODULES = _feature("MTP with several modules", "stand_ins.mtp_modules")
NGRAMS = _feature("drafts from n-grams")


@cache
def models_of(module: str) -> Feature:
    """Returns the feature that stands for the models which are built from one of vLLM's model files."""
    return pack.feature(f"the models of {module}.py", entries=[f"vllm.model_executor.models.{module}"])


_FOR_EACH_PLATFORM = "Each platform answers these for its own device."
pack.implements("vllm.platforms.interface:Platform", reason=_FOR_EACH_PLATFORM)
pack.implements("vllm.v1.attention.backend:AttentionBackend", reason=_FOR_EACH_PLATFORM)
pack.implements("vllm.v1.worker.worker_base:WorkerBase", reason=_FOR_EACH_PLATFORM)
pack.implements("vllm.v1.worker.gpu_worker:Worker", reason=_FOR_EACH_PLATFORM)
pack.implements(
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1",
    reason="Each connector answers these for its own transport.",
)
pack.implements("vllm.lora.punica_wrapper.punica_base:PunicaWrapperBase", reason=_FOR_EACH_PLATFORM)
pack.implements(
    "vllm.distributed.device_communicators.base_device_communicator:DeviceCommunicatorBase",
    reason=_FOR_EACH_PLATFORM,
)
