"""Ends an answer at a stop string, wherever it lies among the tokens.

lmdeploy turns each stop string into up to five token ids that contain it, and ignores one of several tokens.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.serving.stops import StopFinder

if TYPE_CHECKING:
    from lmdeploy.messages import EngineOutput, GenerationConfig
    from lmdeploy.serve.core.async_engine import AsyncEngine, GenOut
    from lmdeploy.tokenizer import Tokenizer

_ENGINE = "lmdeploy.serve.core.async_engine:AsyncEngine"
_OLD_ENGINE = "lmdeploy.serve.async_engine:AsyncEngine"
_IGNORED = "A stop string is ignored unless it lies within one of a few tokens."
_ANY_TEXT = "lmdeploy looks for stop strings in the text."
_WITHOUT_0_11 = "lmdeploy 0.11 is no longer supported."
# Hands a request's finder from `generate`, which has its text, to `safe_run`, which has its tokens.
_finder: ContextVar[StopFinder] = ContextVar("finder")


@pack.wrap(
    "lmdeploy.messages:GenerationConfig.convert_stop_bad_words_to_ids",
    reason="A token that only contains a stop string is dropped whole, with the text before that string.",
    remove_when=_ANY_TEXT,
)
def stop_at_exact_tokens(
    original: Callable[[Any, Any], None], self: GenerationConfig, tokenizer: Tokenizer
) -> None:
    words, self.stop_words = self.stop_words, None
    original(self, tokenizer)
    self.stop_words = words
    # The engine itself stops at these, and a special token would not show in the text.
    for word in () if self.ignore_eos else words or ():
        tokens = tokenizer.encode(word, add_bos=False, add_special_tokens=False)
        if len(tokens) == 1 and tokenizer.decode(tokens, skip_special_tokens=False) == word:
            self.stop_token_ids = [*(self.stop_token_ids or ()), *tokens]


@pack.wrap(f"{_ENGINE}.generate", versions=">=0.12", reason=_IGNORED, remove_when=_ANY_TEXT)
@pack.wrap(f"{_OLD_ENGINE}.generate", versions="<0.12", reason=_IGNORED, remove_when=_WITHOUT_0_11)
async def find_stop_strings(original: Callable[..., Any], *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    finder = StopFinder()
    _finder.set(finder)
    part: GenOut
    async with aclosing(original(*args, **kwargs)) as parts:
        async for part in parts:
            is_last = part.finish_reason is not None
            if finder.ended_at is not None:
                if not is_last:
                    continue
                part.response, part.token_ids, part.logprobs = "", [], None
            elif finder.words and part.finish_reason != "error":
                part.response = finder.feed(part.response, part.generate_token_len, is_last)
            if is_last and finder.ended_at is not None:
                part.finish_reason, part.generate_token_len = "stop", finder.ended_at
            yield part


@pack.wrap(f"{_ENGINE}.safe_run", versions=">=0.12", reason=_IGNORED, remove_when=_ANY_TEXT)
@pack.wrap(f"{_OLD_ENGINE}.safe_run", versions="<0.12", reason=_IGNORED, remove_when=_WITHOUT_0_11)
def end_at_stop_strings(original: Callable[..., Any], self: AsyncEngine, *args: Any, **kwargs: Any) -> Any:
    config: GenerationConfig | None = kwargs.get("gen_config")
    run, finder = original(self, *args, **kwargs), _finder.get(None)
    if finder is None or config is None or not config.stop_words:
        return run
    finder.words, finder.keeps_word = config.stop_words, config.include_stop_str_in_output
    finder.min_tokens = config.min_new_tokens or 0
    handle, session_id = (
        args[0],
        kwargs["session"].session_id if "session" in kwargs else kwargs["session_id"],
    )

    @asynccontextmanager
    async def ending_run() -> AsyncIterator[AsyncIterator[Any]]:
        async with run as outputs:
            yield _until_found(outputs, finder, lambda: handle.async_cancel(session_id))

    return ending_run()


async def _until_found(
    outputs: AsyncIterator[Any], finder: StopFinder, cancel: Callable[[], Any]
) -> AsyncIterator[Any]:
    """Hands on one token at a time, so that none follows the one that completes a stop string."""
    from lmdeploy.messages import ResponseType

    async for output in outputs:
        for piece in _single_tokens(output):
            yield piece
            if finder.ended_at is not None and piece.status == ResponseType.SUCCESS:
                if output.status == ResponseType.SUCCESS:
                    await cancel()
                async for _ in outputs:
                    pass
                # So it counts as a request that has succeeded. `find_stop_strings` drops the repeated token.
                yield replace(piece, status=ResponseType.FINISH)
                return


def _single_tokens(output: EngineOutput) -> list[Any]:
    from lmdeploy.messages import ResponseType

    count, logprobs = len(output.token_ids), output.logprobs
    if count <= 1:
        return [output]
    return [
        replace(
            output,
            status=output.status if place == count - 1 else ResponseType.SUCCESS,
            token_ids=[token],
            logprobs=logprobs and logprobs[place : place + 1],
        )
        for place, token in enumerate(output.token_ids)
    ]
