"""Starts lmdeploy's offline API and asks it for tokens and logprobs, for `dlpatch verify`."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from unittest import mock

from lmdeploy.api import pipeline
from lmdeploy.cli.cli import CLI
from lmdeploy.cli.serve import SubCliServe
from lmdeploy.messages import GenerationConfig
from lmdeploy.serve.openai import api_server

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.verify.engine.interface import OfflineEngine, Request
from dlpatch.verify.records import TOP_LOGPROBS, Answer

if TYPE_CHECKING:
    from lmdeploy.pipeline import Pipeline
    from lmdeploy.pytorch.engine.engine import Engine as PytorchEngine
    from lmdeploy.serve.core.async_engine import AsyncEngine, GenOut

__all__ = ["Engine"]

# lmdeploy gives no logprobs and keeps no prefixes unless it is told to.
_OURS = ("--logprobs-mode", "raw_logprobs", "--enable-prefix-caching", "--server-name", "127.0.0.1")


class Engine(OfflineEngine):
    def __init__(self, model: str, options: Sequence[str]) -> None:
        arguments = _server_arguments(model, options)
        self.config_overrides = dict(arguments["backend_config"].hf_overrides or {})
        taken = inspect.signature(pipeline).parameters
        self._pipeline: Pipeline = pipeline(
            model, **{name: value for name, value in arguments.items() if name in taken}
        )
        self._engine: AsyncEngine = compat.PIPELINE_ENGINE.read(self._pipeline, self._pipeline)
        inner: PytorchEngine = self._engine.engine
        self.context_length = min(self._engine.session_len, inner.max_session_len)

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        async def answer_all() -> list[Answer]:
            return await asyncio.gather(*map(self._answer, requests))

        return asyncio.run_coroutine_threadsafe(answer_all(), self._pipeline.internal_thread.loop).result()

    def stop(self) -> None:
        self._pipeline.close()

    async def _answer(self, request: Request) -> Answer:
        # `ignore_eos` would forbid the stop tokens, which changes the choice. So an answer may end early.
        config = GenerationConfig(
            max_new_tokens=request.max_tokens, logprobs=TOP_LOGPROBS, include_stop_str_in_output=True
        )
        parts: list[GenOut] = [part async for part in await _stream(self._engine, request.prompt, config)]
        if parts[-1].finish_reason not in ("length", "stop"):
            raise RuntimeError(
                f"lmdeploy ended a request with {parts[-1].finish_reason!r}: {parts[-1].response}"
            )
        tokens = [int(token) for part in parts for token in part.token_ids or ()]
        return Answer.from_rows(
            request.prompt, tokens, [row for part in parts for row in part.logprobs or ()]
        )


def _server_arguments(model: str, options: Sequence[str]) -> dict[str, Any]:
    """Returns what `lmdeploy serve api_server` makes of the options. Only that command knows all of them."""
    SubCliServe.add_parsers()
    parsed = CLI.parser.parse_args(["serve", "api_server", model, *options, *_OURS])
    if parsed.dp > 1:
        # The command would launch servers in another way.
        SUPPORT.refuse("`--dp` in `dlpatch verify`", "Leave it out.")
    with mock.patch.object(api_server, "serve") as serve:
        parsed.run(parsed)
    return dict(serve.call_args.kwargs)


async def _stream(engine: AsyncEngine, prompt: list[int], config: object) -> Any:
    """Returns the outputs of a new session of the `AsyncEngine`, since the pipeline takes only text."""
    session = engine.session_mgr.get() if compat.SESSIONS.exists else next(vars(engine)["_session_id"])
    request = {"messages": None, "session_id": session, "input_ids": list(prompt), "gen_config": config}
    if compat.PREPROCESS.exists:
        return engine.generate(await engine.preprocess(**request))
    return engine.generate(**request)
