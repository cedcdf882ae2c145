"""The runner's copy of each request, which follows the scheduler's output. It does not import vLLM."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dlpatch.engines.vllm import compat

if TYPE_CHECKING:
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.outputs import LogprobsTensors

__all__ = ["ScheduledRequest", "Sequence", "Sequences"]


@dataclass(eq=False, slots=True)
class Sequence:
    """What the runner knows of one request, from its first step to its last."""

    id: str
    #: The prompt, then the output so far.
    tokens: list[int]
    prompt_length: int
    params: SamplingParams
    seed: int
    block_table: NDArray[np.int32]
    num_cached_tokens: int
    images: list[MultiModalFeatureSpec]
    #: For multimodal rotary embedding: the prompt's positions [axes, tokens], and the shift of later ones.
    prompt_positions: tuple[Any, int] | None = None
    #: The logprobs of the prompt's chunks that have run.
    prompt_logprobs: list[LogprobsTensors] = field(default_factory=list)


@dataclass(slots=True)
class ScheduledRequest:
    """The tokens of one sequence that one step computes."""

    sequence: Sequence
    #: The row of the first token in the step's tensors.
    first_row: int
    #: The position of the first token in the sequence.
    num_cached_tokens: int
    #: The drafts are the last of these.
    tokens: list[int]
    drafts: list[int]
    #: A token is sampled from this many of the last rows. It is zero until the prompt's last chunk.
    num_samples: int

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + len(self.tokens))

    @property
    def kv_len(self) -> int:
        """The number of the sequence's tokens that are in the cache after this step."""
        return self.num_cached_tokens + len(self.tokens)


class Sequences:
    """The sequences of the requests that have not finished."""

    def __init__(self, seed: str) -> None:
        self._by_id: dict[str, Sequence] = {}
        # Each tensor-parallel rank samples, so all of them must give a request the same seed.
        self._seeds = random.Random(seed)

    def update(self, output: SchedulerOutput) -> list[ScheduledRequest]:
        """Applies the scheduler's changes to the sequences, and returns the requests of the step."""
        for request_id in output.finished_req_ids:
            self._by_id.pop(request_id, None)
        for new in output.scheduled_new_reqs:
            self._by_id[new.req_id] = self._create(new)
        cached = output.scheduled_cached_reqs
        resumed = compat.RESUMED_REQUESTS.read(cached, ())
        for request_id, new_blocks, num_cached_tokens in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            sequence = self._by_id[request_id]
            sequence.num_cached_tokens = num_cached_tokens
            if new_blocks:
                kept = () if request_id in resumed else sequence.block_table
                sequence.block_table = np.array([*kept, *new_blocks[0]], dtype=np.int32)
        return self._scheduled_requests(output)

    def _create(self, new: NewRequestData) -> Sequence:
        params = new.sampling_params
        return Sequence(
            id=new.req_id,
            tokens=list(new.prefill_token_ids or new.prompt_token_ids),
            prompt_length=len(new.prompt_token_ids),
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            block_table=np.array(new.block_ids[0], dtype=np.int32),
            num_cached_tokens=new.num_computed_tokens,
            images=new.mm_features,
        )

    def _scheduled_requests(self, output: SchedulerOutput) -> list[ScheduledRequest]:
        requests, row = [], 0
        for request_id, count in output.num_scheduled_tokens.items():
            sequence = self._by_id[request_id]
            start, stop = sequence.num_cached_tokens, sequence.num_cached_tokens + count
            drafts = output.scheduled_spec_decode_tokens.get(request_id, [])
            # The scheduler pads drafts with -1, which no sample will equal.
            tokens = sequence.tokens[start:stop] + [max(draft, 0) for draft in drafts]
            num_samples = 1 + len(drafts) if stop >= len(sequence.tokens) else 0
            requests.append(ScheduledRequest(sequence, row, start, tokens, drafts, num_samples))
            row += count
        return requests
