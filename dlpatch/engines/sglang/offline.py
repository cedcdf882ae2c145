"""Starts SGLang's offline API and asks it for tokens and logprobs, for `dlpatch verify`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from sglang.srt.entrypoints import engine
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from dlpatch.verify.engine.interface import OfflineEngine, Request
from dlpatch.verify.records import TOP_LOGPROBS, Answer

__all__ = ["Engine"]


class Engine(OfflineEngine):
    def __init__(self, model: str, options: Sequence[str]) -> None:
        load_plugins()
        arguments: Any = prepare_server_args([*options, "--model-path", model])
        self.config_overrides = json.loads(arguments.json_model_override_args)
        self._engine = engine.Engine(server_args=arguments)
        self.context_length = self._engine.tokenizer_manager.max_req_input_len

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        results = self._engine.generate(
            input_ids=[request.prompt for request in requests],
            sampling_params=[
                {"temperature": 0, "max_new_tokens": request.max_tokens, "ignore_eos": True}
                for request in requests
            ],
            return_logprob=True,
            top_logprobs_num=TOP_LOGPROBS,
            # Logprobs of the prompt would keep a request from reading the prefix cache.
            logprob_start_len=-1,
        )
        return [
            _answer(request, result["meta_info"]) for request, result in zip(requests, results, strict=True)
        ]

    def stop(self) -> None:
        self._engine.shutdown()


def _answer(request: Request, meta: dict[str, Any]) -> Answer:
    if meta["finish_reason"]["type"] == "abort":
        raise RuntimeError(meta["finish_reason"]["message"])
    chosen = meta["output_token_logprobs"]
    steps = zip(chosen, meta["output_top_logprobs"], strict=True)
    rows = [{token: value for value, token, _ in [own, *likeliest]} for own, likeliest in steps]
    return Answer.from_rows(request.prompt, [token for _, token, _ in chosen], rows)
