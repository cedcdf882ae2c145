"""lmdeploy's real scheduler without a model, stepped as each release's engine loop steps it."""

import inspect
import random

import numpy as np
from lmdeploy.pytorch.config import CacheConfig, SchedulerConfig
from lmdeploy.pytorch.messages import MessageStatus, SamplingParam, SequenceMeta, UpdateTokenMode
from lmdeploy.pytorch.paging.scheduler import Scheduler
from lmdeploy.pytorch.strategies.ar.sequence import ARSequenceStrategy

from tests.engines.harness.checks.scheduling import SAMPLED, Scheduled

HAS_SHORT_PREFILL_STEPS = "allow_long_prefill" in inspect.signature(Scheduler.schedule).parameters


class Rig:
    def __init__(self, capacity, prefix_caching=True):
        cache = CacheConfig(
            max_batches=capacity.step_sequences,
            block_size=capacity.block_size,
            num_cpu_blocks=0,
            num_gpu_blocks=capacity.cache_tokens // capacity.block_size,
            max_prefill_token_num=capacity.step_tokens,
            enable_prefix_caching=prefix_caching,
        )
        self.scheduler = Scheduler(
            SchedulerConfig(max_batches=capacity.step_sequences, max_session_len=capacity.cache_tokens),
            cache,
            seq_meta=SequenceMeta(capacity.block_size, strategy=ARSequenceStrategy()),
        )
        self.step_tokens = capacity.step_tokens
        self.running, self.chunked, self.random = [], None, random.Random(0)

    def add(self, request, prompt, max_tokens):
        session = self.scheduler.add_session(request)
        return session.add_sequence(np.array(prompt), SamplingParam(max_new_tokens=max_tokens))

    def unfinished(self):
        return len(self.scheduler.sessions)

    def step(self):
        if self.chunked:
            return self.next_chunk()
        is_short = HAS_SHORT_PREFILL_STEPS and self.random.random() < 0.5
        return self.prefill(**({"allow_long_prefill": False} if is_short else {})) or self.decode()

    def prefill(self, **options):
        batch = self.scheduler.schedule(is_prefill=True, **options).running
        self.scheduler.activate_seqs(batch)
        if len(batch) == 1 and batch[0].num_token_ids > self.step_tokens:
            self.chunked = batch[0]
            return self.next_chunk()
        return self.run(batch)

    def next_chunk(self):
        seq = self.chunked
        size, is_last = min(seq.num_token_ids, self.step_tokens), seq.num_token_ids <= self.step_tokens
        reserve = getattr(self.scheduler, "reserve_long_context_chunk", None)
        if reserve and not reserve(seq, size, is_last_chunk=is_last):
            return self.decode()
        if is_last:
            self.chunked = None
            return self.run([seq])
        part = Scheduled(seq.session_id, seq.num_history_ids, size)
        seq.set_step(seq.num_history_ids + size)
        return [part]

    def decode(self):
        waiting, self.running = self.running, []
        if not waiting:
            return []
        if hasattr(self.scheduler, "schedule_running"):
            self.scheduler.schedule_running(waiting, 1, 1)
            for seq in waiting:
                if seq.status == MessageStatus.READY:
                    seq.state.evict()
        else:
            self.scheduler.deactivate_seqs(waiting)
            self.scheduler.activate_seqs(self.scheduler.schedule(is_prefill=False, prealloc_size=1).running)
        return self.run([seq for seq in waiting if seq.status == MessageStatus.RUNNING])

    def run(self, batch):
        parts = [Scheduled(seq.session_id, seq.num_history_ids, seq.num_token_ids) for seq in batch]
        for seq in batch:
            seq.update_token_ids(np.array([SAMPLED]), mode=UpdateTokenMode.DECODE)
            if seq.num_new_tokens < seq.sampling_param.max_new_tokens:
                self.running.append(seq)
            else:
                self.scheduler.end_session(seq.session_id)
        return parts
