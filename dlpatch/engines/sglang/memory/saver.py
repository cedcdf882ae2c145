"""Frees a scheduler's weights, caches and graphs, in place of torch-memory-saver, which needs CUDA."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sglang.srt.runtime_context import get_exec
from torch import Tensor

from dlpatch.engines.sglang.layers.attention import is_latent_attention
from dlpatch.engines.sglang.layers.caches import caches_of
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.resources.sleep import CACHE, WEIGHTS, Sleeper
from dlpatch.engines.shared.weights.updates import LiveWeights

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

__all__ = ["Saver"]


class Saver:
    """What SGLang's updater calls to release and resume a tag. `runners` begins with the target's."""

    enabled = True

    def __init__(self, runners: list[ModelRunner], context: Context) -> None:
        self._runners, self._context = runners, context
        self.sleeper = Sleeper(context.device)
        self.weights = LiveWeights(runners[0].model, context, self.sleeper)

    def pause(self, tag: str) -> None:
        self._context.device.synchronize()
        # Memory comes back at other addresses, so the graphs go with every tag.
        self._context.clear_graphs()
        if tag == WEIGHTS:
            self.weights.release(self._kept(), discard=not get_exec().features.enable_weights_cpu_backup)
        elif tag == CACHE:
            caches = [x for runner in self._runners for x in caches_of(runner.model_config).tensors()]
            self.sleeper.release(CACHE, caches, {x.untyped_storage().data_ptr() for x in caches})
        else:
            self._context.device.empty_cache()

    def resume(self, tag: str) -> None:
        if tag == WEIGHTS:
            self.weights.restore()
        else:
            self.sleeper.restore(tag)

    def _kept(self) -> Iterator[Tensor]:
        """Yields what waits on the host in any case: drafters, and the absorbed up-projections."""
        for runner in self._runners:
            yield from runner.model.parameters()
            for module in filter(is_latent_attention, runner.model.modules()):
                yield from (x for x in (module.w_kc, module.w_vc) if x is not None)
