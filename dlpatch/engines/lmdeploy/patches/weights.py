"""Makes lmdeploy load all of a checkpoint, or refuse it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent
    from lmdeploy.pytorch.nn.embedding import ParallelEmbedding
    from lmdeploy.pytorch.weight_loader.model_weight_loader import ModelWeightLoader


@pack.wrap(
    "lmdeploy.pytorch.weight_loader.model_weight_loader:ModelWeightLoader.load_model_weights",
    reason="lmdeploy leaves the parameters unset that a checkpoint lacks, and drops some tensors.",
    remove_when="lmdeploy accounts for every tensor, and for every part of a parameter.",
)
def check_weights(
    original: Callable[..., None], self: ModelWeightLoader, model: Any, *args: Any, **kwargs: Any
) -> None:
    from dlpatch.engines.shared.overrides import overridden
    from dlpatch.engines.shared.weights.check import WeightCheck

    generates = not type(model).__name__.endswith(("RewardModel", "Classification"))
    # These layers of latent attention are made from `kv_b_proj`, in newer releases after the load.
    derived = (".kc.weight", ".vc.weight")
    check = WeightCheck(model, getattr(model, "config", None), generates=generates, derived=derived)
    read_file = self._get_weights_iterator
    with (
        overridden(self, "_get_weights_iterator", lambda path: check.watch(read_file(path))),
        check.loading(),
    ):
        original(self, model, *args, **kwargs)


@pack.wrap(
    "lmdeploy.pytorch.engine.model_agent:BaseModelAgent.build_model",
    reason="With a tied config, lmdeploy drops a head that differs from the embedding.",
    remove_when="lmdeploy compares the two, as transformers does.",
)
def untie_own_head(original: Callable[[Any], None], self: BaseModelAgent) -> None:
    from lmdeploy.pytorch.weight_loader.model_weight_loader import ModelWeightLoader

    from dlpatch.engines.shared.weights import heads

    if heads.untie_own_head(
        self.model_config.hf_config, lambda: ModelWeightLoader(self.model_path)._shard_paths
    ):
        self.model_config.tie_word_embeddings = False
    original(self)


@pack.wrap(
    "lmdeploy.pytorch.nn.embedding:ParallelEmbedding.weight_loader",
    versions=">=0.12",
    reason="lmdeploy sets the embedding of the padding token to zero. In many models that token also ends a "
    "turn, and transformers keeps what the checkpoint holds.",
    remove_when="lmdeploy keeps that row.",
)
def keep_padding_embedding(
    original: Callable[..., None], self: ParallelEmbedding, *args: Any, **kwargs: Any
) -> None:
    self.padding_idx = None
    original(self, *args, **kwargs)
