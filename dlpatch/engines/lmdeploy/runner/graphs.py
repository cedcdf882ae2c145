"""Runs the model: decode steps through graphs, and all others eagerly."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from lmdeploy.pytorch.backends.graph_runner import GraphRunner
from lmdeploy.pytorch.model_inputs import get_step_ctx_manager
from torch import Tensor

from dlpatch.engines.lmdeploy.layers.attention import attention_layers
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
_PER_TOKEN = ("input_ids", "position_ids", "mrope_position_ids", "target_hidden_states")
# Its outputs that have one, and that a graph may return. Drafters read all but the first.
_OUTPUTS = ("hidden_states", "aux_hidden_states", "hidden_states_prenorm", "draft_aux_hidden_states")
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
    # By the width of the hidden states that a drafter takes. Those of EAGLE-3's first pass are wider.
    _graphs: dict[int, DecodeGraphs] | None = None
    # The width of each output. A graph returns them side by side.
    _outputs: dict[str, int]
    _is_causal = True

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
        outputs: Any = {_OUTPUTS[0]: output} if isinstance(output, Tensor) else output
        if not (isinstance(outputs, dict) and _given(outputs) <= set(_OUTPUTS)):
            fallbacks.record(fallbacks.GRAPH, "the model returns more than its hidden states")
            return False
        masks = {layer.causal for layer in attention_layers(self.model)}
        if len(masks) > 1:
            fallbacks.record(fallbacks.GRAPH, "only some of the model's layers are causal")
            return False
        self._is_causal = all(masks)
        self._outputs = {name: outputs[name].shape[-1] for name in _OUTPUTS if name in _given(outputs)}
        return True

    def _decode(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        metadata: StepMetadata = inputs["attn_metadata"]
        hidden_states = inputs.get("target_hidden_states")
        graphs = self._graphs_for(0 if hidden_states is None else hidden_states.shape[-1], metadata.width)
        self._inputs = inputs
        rows = [inputs[name].transpose(0, 1) for name in self._per_token()]
        joined = graphs(metadata.batch if self._is_causal else metadata.unmasked, *rows)[None]
        if len(self._outputs) == 1:
            return {_OUTPUTS[0]: joined}
        parts = joined.split_with_sizes(list(self._outputs.values()), -1)
        return {name: part.contiguous() for name, part in zip(self._outputs, parts, strict=True)}

    def _graphs_for(self, hidden_size: int, width: int) -> DecodeGraphs:
        """`width` is the number of tokens of a sequence. A model's widest step comes first."""
        self._graphs = self._graphs or {}
        if hidden_size not in self._graphs:
            blocks, block_size = get_step_ctx_manager().current_context().kv_caches[0][0].shape[:2]
            # The patch `size_cache` notes it. Without that, only the cache limits a sequence.
            longest = vars(self.cache_config).get("dlpatch_context", blocks * block_size)
            self._graphs[hidden_size] = self.context.decode_graphs(
                self._forward,
                max_batch=int(self.cache_config.max_batches) * width,
                max_blocks=min(blocks, -(-longest // block_size)),
                block_size=block_size,
                spare_block=_SPARE_BLOCK,
            )
        return self._graphs[hidden_size]

    def _per_token(self) -> list[str]:
        return [name for name in _PER_TOKEN if self._inputs.get(name) is not None]

    def _forward(self, batch: Batch, *rows: Tensor) -> Tensor:
        columns = {name: x.transpose(0, 1) for name, x in zip(self._per_token(), rows, strict=True)}
        inputs = self._inputs | columns | {"attn_metadata": StepMetadata(batch, is_decoding=True)}
        output = self.model(**inputs)
        parts = [output] if isinstance(output, Tensor) else [output[name] for name in self._outputs]
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1))[0]
