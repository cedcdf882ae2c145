"""Keeps requests and control calls away from memory that is released, or whose values are wrong."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from sglang.srt.managers.io_struct import AbortReq

from dlpatch.engines.sglang.memory.saver import Saver
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.resources.sleep import WEIGHTS
from dlpatch.engines.shared.weights.updates import make_writable
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

__all__ = ["Guard", "guard_of"]

Handler = Callable[[Any], Any]

# Control calls, by the start of their class's name.
_WHOLE_UPDATES = ("UpdateWeightFromDisk", "UpdateWeightsFromIPC", "EndWeightUpdate")
_WRITE = (*_WHOLE_UPDATES, "UpdateWeightsFrom", "BeginWeightUpdate", "PluginWeightUpdate")
_READ = ("GetWeightsByName", "CheckWeights", "SendWeightsToRemote", "RpcReq")


def guard_of(scheduler: Scheduler) -> Guard | None:
    guard: Guard | None = vars(scheduler).get("dlpatch_guard")
    return guard


class Guard:
    """Stands before a scheduler's handlers. All its ranks get the same calls, and come to one verdict.

    `gather` returns a value from each rank that carries out a control call in the same step.
    """

    def __init__(self, scheduler: Scheduler, context: Context, gather: Callable[[Any], list[Any]]) -> None:
        self._gather = gather
        self._scheduler, self._context, self._updater = scheduler, context, scheduler.weight_updater
        runners = [runner for _, runner in self._updater._select_runners()]
        self._saver = self._updater.memory_saver_adapter = Saver(runners, context)
        vars(runners[0].model)["dlpatch_live_weights"] = self._saver.weights
        #: Why the weights of some rank are wrong.
        self._problem: str | None = None
        self._held_continue: Callable[[], Any] | None = None

    def around(self, name: str, handler: Handler) -> Handler:
        """Returns the handler to use for the control calls of the class with this name."""
        if name.startswith(_WRITE):
            return partial(self._write, handler)
        if name.startswith(_READ):
            return partial(self._read, handler)
        if name.startswith(("ReleaseMemory", "ResumeMemory")):
            return partial(self._move, handler)
        if name.startswith(("PauseGeneration", "ContinueGeneration")):
            return partial(self._pause_or_continue, handler)
        return handler

    def refusal(self) -> str | None:
        """Returns why no request can run now."""
        if asleep := self._saver.sleeper.asleep:
            return f"The engine is asleep. Call `resume_memory_occupation` with the tags {asleep} first."
        return self._problem

    def turns_away(self, request: Any) -> bool:
        """Answers a new request with an error, if it cannot run now."""
        if message := self.refusal():
            reason = {"type": "abort", "status_code": HTTPStatus.SERVICE_UNAVAILABLE, "message": message}
            abort = AbortReq(rid=request.rid, finished_reason=reason)
            self._scheduler.ipc_channels.send_to_tokenizer.send_output(abort, request)
        return bool(message)

    def _read(self, handler: Handler, request: Any) -> Any:
        self._require_weights()
        make_writable(self._context)
        return handler(request)

    def _write(self, handler: Handler, request: Any) -> Any:
        if self._scheduler.enable_hicache_storage:
            SUPPORT.refuse("new weights with a storage backend", "It would return the old weights' prefixes.")
        ends = type(request).__name__.startswith(_WHOLE_UPDATES)
        self._require_weights()
        make_writable(self._context)
        try:
            reply = handler(request)
        except Exception as error:
            if type(request).__name__.startswith("EndWeightUpdate"):
                # The next update could not begin.
                self._updater._session = None
            self._settle(f"{type(error).__name__}: {error}", ends)
            raise
        failure = self._settle(None if reply.success else reply.message, ends)
        if failure:
            reply.success, reply.message = False, failure
        return reply

    def _settle(self, failure: str | None, ends: bool) -> str | None:
        """Returns what the caller must be told. Only the first rank replies, so it speaks for all."""
        if ends:
            self._saver.weights.end_update()
        before, failure = self._problem, self._agree(failure)
        if self._problem != before:
            # The prefixes are those of other weights, and SGLang flushes only after a success.
            self._scheduler.flush_cache()
        self._continue_if_ready()
        if self._problem and (failure or ends):
            return " ".join(filter(None, [failure, self._problem, "Until then, requests are refused."]))
        return failure

    def _move(self, handler: Handler, request: Any) -> Any:
        try:
            return handler(request)
        finally:
            self._agree(None)
            self._continue_if_ready()

    def _pause_or_continue(self, handler: Handler, request: Any) -> Any:
        """The requests that a pause has kept must wait until they can run."""
        self._held_continue = None
        if type(request).__name__.startswith("Continue") and self.refusal():
            self._held_continue = partial(handler, request)
            return None
        return handler(request)

    def _continue_if_ready(self) -> None:
        if self._held_continue and not self.refusal():
            held, self._held_continue = self._held_continue, None
            held()

    def _require_weights(self) -> None:
        if WEIGHTS in self._saver.sleeper.asleep:
            raise UnsupportedError("The weights are released. Resume the tag `weights` first.")

    def _agree(self, failure: str | None) -> str | None:
        """Adopts any rank's problem with its weights, and returns any rank's failure."""
        reports = self._gather((failure, self._saver.weights.problem()))
        failure, self._problem = (next(filter(None, column), None) for column in zip(*reports, strict=True))
        return failure
