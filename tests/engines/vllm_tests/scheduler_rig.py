"""The scheduler of a live in-process engine, stepped without its model. This runs in the engine's process."""

import inspect
import itertools
from dataclasses import fields

from tests.engines.harness.checks import scheduling

_serial = itertools.count()


class Rig:
    def __init__(self, llm, patched):
        self.core = llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        schedule = type(self.scheduler).schedule
        self.schedule = schedule if patched else inspect.unwrap(schedule)
        self.numbers = {}
        assert self.scheduler.reset_prefix_cache()

    def add(self, request, prompt, max_tokens):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        name = f"rig-{next(_serial)}"
        self.numbers[name] = request
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        self.scheduler.add_request(
            Request(name, prompt, params, None, block_hasher=self.core.request_block_hasher)
        )

    def step(self):
        from vllm.v1.outputs import ModelRunnerOutput

        scheduled = self.schedule(self.scheduler)
        counts = scheduled.num_scheduled_tokens
        requests = [self.scheduler.requests[name] for name in counts]
        step = [
            scheduling.Scheduled(self.numbers[name], request.num_computed_tokens - count, count)
            for (name, count), request in zip(counts.items(), requests, strict=True)
        ]
        results = {
            "req_ids": list(counts),
            "req_id_to_index": {name: index for index, name in enumerate(counts)},
            "sampled_token_ids": [
                [scheduling.SAMPLED] if request.num_computed_tokens >= request.num_tokens else []
                for request in requests
            ],
        }
        known = {field.name for field in fields(ModelRunnerOutput)}
        output = ModelRunnerOutput(**{name: value for name, value in results.items() if name in known})
        self.scheduler.update_from_output(scheduled, output)
        return step

    def unfinished(self):
        return self.scheduler.get_num_unfinished_requests()


def check_isolation(llm, capacity):
    scheduling.check_isolation(lambda _: Rig(llm, patched=True), capacity)


def check_mixing(llm, capacity):
    scheduling.check_mixing(lambda _: Rig(llm, patched=False), capacity)
