"""Runs the model: decode steps through graphs, and all others eagerly."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lmdeploy.pytorch.backends.graph_runner import GraphRunner
from lmdeploy.pytorch.model_inputs import get_step_ctx_manager
from torch import Tensor

from dlpatch.engines.lmdeploy.runner.batch import StepMetadata
from dlpatch.engines.lmdeploy.runner.media import without_stray_placeholders
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.overrides import overridden
from dlpatch.kernels import fallbacks
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.decode_graphs import DecodeGraphs

if TYPE_CHECKING:
    from lmdeploy.pytorch.model_inputs import StepContext

__all__ = ["DecodeRunner"]

# The model's inputs that have a column for each token.
_PER_TOKEN = ("input_ids", "position_ids", "mrope_position_ids")
# The layers take their state slots from the batch.
_GRAPH_INPUTS = {*_PER_TOKEN, "past_key_values", "attn_metadata", "state_ids"}
# The engine reserves it for padding.
_SPARE_BLOCK = 0


def _given(values: dict[str, Any]) -> set[str]:
    return {name for name, value in values.items() if value is not None and value is not False}


class DecodeRunner(GraphRunner):
    """Runs the steps of one model. Whoever makes it sets `context`."""

    # It is no argument of `__init__`, because an override would make lmdeploy's constructor a seam.
    context: Context
    # The first step, which is a prefill, shows whether the model can use graphs.
    _uses_graphs: bool | None = None
    _graphs: DecodeGraphs | None = None

    def __call__(self, **kwargs: Any) -> Any:
        metadata = kwargs["attn_metadata"]
        if self._uses_graphs and metadata.is_decoding:
            given = _given(kwargs)
            if given <= _GRAPH_INPUTS:
                return self._decode(kwargs)
            fallbacks.record(fallbacks.GRAPH, f"the model takes {', '.join(sorted(given - _GRAPH_INPUTS))}")
        output = self.model(**kwargs)
        if self._uses_graphs is None:
            self._uses_graphs = self._can_use_graphs(output)
        return output

    def prepare_inputs_for_generation(
        self, past_key_values: Any, inputs_embeds: Tensor | None = None, context: StepContext = None
    ) -> Any:
        if not context.input_multimodals or context.input_embeddings is not None:
            return super().prepare_inputs_for_generation(past_key_values, inputs_embeds, context)
        # The models find the places of images by their token, which another request may have in its text.
        with overridden(context, "input_ids", hidden := without_stray_placeholders(context)):
            inputs = super().prepare_inputs_for_generation(past_key_values, inputs_embeds, context)
        return {name: context.input_ids if value is hidden else value for name, value in inputs.items()}

    def reset(self) -> None:
        super().reset()
        self._graphs = None
        self._inputs: dict[str, Any] = {}

    def get_capture_batch_sizes(self) -> list[int]:
        """Returns the batch sizes that the engine warms up. One step serves for the graphs of all sizes."""
        return [1]

    def _can_use_graphs(self, output: object) -> bool:
        if self.backend_config.eager_mode or not self.context.capabilities.graphs:
            return False
        if isinstance(output, Tensor) or (isinstance(output, dict) and _given(output) == {"hidden_states"}):
            return True
        fallbacks.record(fallbacks.GRAPH, "the model returns more than its hidden states")
        return False

    def _decode(self, inputs: dict[str, Any]) -> Tensor:
        if self._graphs is None:
            blocks, block_size = get_step_ctx_manager().current_context().kv_caches[0][0].shape[:2]
            # The patch `size_cache` notes it. Without that, only the cache limits a sequence.
            longest = vars(self.cache_config).get("dlpatch_context", blocks * block_size)
            self._graphs = self.context.decode_graphs(
                self._forward,
                max_batch=int(self.cache_config.max_batches),
                max_blocks=min(blocks, -(-longest // block_size)),
                block_size=block_size,
                spare_block=_SPARE_BLOCK,
            )
        self._inputs = inputs
        rows = [inputs[name].T for name in self._per_token()]
        return self._graphs(inputs["attn_metadata"].batch, *rows)[None]

    def _per_token(self) -> list[str]:
        return [name for name in _PER_TOKEN if self._inputs.get(name) is not None]

    def _forward(self, batch: Batch, *rows: Tensor) -> Tensor:
        columns = {name: value.T for name, value in zip(self._per_token(), rows, strict=True)}
        inputs = self._inputs | columns | {"attn_metadata": StepMetadata(batch, is_decoding=True)}
        output = self.model(**inputs)
        hidden_states: Tensor = output if isinstance(output, Tensor) else output["hidden_states"]
        return hidden_states[0]
