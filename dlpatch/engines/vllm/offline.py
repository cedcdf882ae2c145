"""Starts vLLM's offline API and asks it for tokens and logprobs, for `dlpatch verify`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.llm import LLM
from vllm.sampling_params import SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

from dlpatch.verify.engine.interface import OfflineEngine, Request
from dlpatch.verify.records import TOP_LOGPROBS, Answer

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput

__all__ = ["Engine"]


class Engine(OfflineEngine):
    def __init__(self, model: str, options: Sequence[str]) -> None:
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm"))
        arguments = EngineArgs.from_cli_args(parser.parse_args([*options, "--model", model]))
        ours = {"max_logprobs": TOP_LOGPROBS, "logprobs_mode": "raw_logprobs"}
        self.config_overrides = dict(arguments.hf_overrides or {})
        self._llm = LLM(**vars(arguments) | ours)
        self.context_length = self._llm.llm_engine.model_config.max_model_len

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        prompts = [{"prompt_token_ids": request.prompt} for request in requests]
        outputs = self._llm.generate(prompts, [_greedy(request) for request in requests], use_tqdm=False)
        return [
            _answer(request, output.outputs[0]) for request, output in zip(requests, outputs, strict=True)
        ]

    def stop(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


def _greedy(request: Request) -> Any:
    return SamplingParams(
        temperature=0, max_tokens=request.max_tokens, logprobs=TOP_LOGPROBS, ignore_eos=True, detokenize=False
    )


def _answer(request: Request, output: CompletionOutput) -> Answer:
    if output.finish_reason != "length":
        raise RuntimeError(f"vLLM ended a request with {output.finish_reason!r} ({output.stop_reason}).")
    rows = [{token: entry.logprob for token, entry in row.items()} for row in output.logprobs]
    return Answer.from_rows(request.prompt, output.token_ids, rows)
