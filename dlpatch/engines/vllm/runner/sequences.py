"""The runner's copy of each request, kept current from the scheduler's output."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.outputs import LogprobsTensors


@dataclass(eq=False, slots=True)
class Sequence:
    id: str
    #: The prompt, then the answer so far.
    tokens: list[int]
    prompt_length: int
    params: SamplingParams
    seed: int
    blocks: NDArray[np.int32]
    #: Tokens that are in the cache.
    computed: int
    images: list[Any]
    #: Under multimodal rotary embedding: the prompt's [axes, tokens], and the shift of later positions.
    prompt_positions: tuple[Any, int] | None = None
    #: One entry for each chunk of the prompt that has run.
    prompt_logprobs: list[LogprobsTensors] = field(default_factory=list)


@dataclass(slots=True)
class Part:
    """A sequence's share of one step."""

    sequence: Sequence
    #: The step's first row of this part.
    row: int
    start: int
    #: The drafts are the last of these.
    tokens: list[int]
    drafts: list[int]
    #: How many of the last rows get a token sampled: none while the prompt goes on.
    samples: int

    @property
    def rows(self) -> range:
        return range(self.row, self.row + len(self.tokens))


class Sequences:
    def __init__(self, seed: str) -> None:
        self._by_id: dict[str, Sequence] = {}
        # Tensor-parallel ranks each sample, and must draw alike.
        self._seeds = random.Random(seed)

    def schedule(self, output: SchedulerOutput) -> list[Part]:
        for finished in output.finished_req_ids:
            self._by_id.pop(finished, None)
        for new in output.scheduled_new_reqs:
            self._by_id[new.req_id] = self._create(new)
        cached = output.scheduled_cached_reqs
        # Up to 0.33 a preempted request may come back here; from then on it comes back as a new one.
        resumed = getattr(cached, "resumed_req_ids", ())
        for request, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            sequence = self._by_id[request]
            sequence.computed = computed
            if blocks:
                kept = () if request in resumed else sequence.blocks
                sequence.blocks = np.array([*kept, *blocks[0]], dtype=np.int32)
        return self._parts(output)

    def _create(self, new: NewRequestData) -> Sequence:
        params = new.sampling_params
        return Sequence(
            id=new.req_id,
            tokens=list(new.prefill_token_ids or new.prompt_token_ids),
            prompt_length=len(new.prompt_token_ids),
            params=params,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            blocks=np.array(new.block_ids[0], dtype=np.int32),
            computed=new.num_computed_tokens,
            images=new.mm_features,
        )

    def _parts(self, output: SchedulerOutput) -> list[Part]:
        parts, row = [], 0
        for request, count in output.num_scheduled_tokens.items():
            sequence = self._by_id[request]
            start, stop = sequence.computed, sequence.computed + count
            drafts = output.scheduled_spec_decode_tokens.get(request, [])
            # The scheduler pads drafts with -1, which no sample will equal.
            tokens = sequence.tokens[start:stop] + [max(draft, 0) for draft in drafts]
            samples = 1 + len(drafts) if stop >= len(sequence.tokens) else 0
            parts.append(Part(sequence, row, start, tokens, drafts, samples))
            row += count
        return parts
