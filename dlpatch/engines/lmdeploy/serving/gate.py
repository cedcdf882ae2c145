"""The check that every call to the server passes before it reaches its endpoint."""

from collections.abc import AsyncIterator
from typing import Any, NoReturn

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from lmdeploy.serve.openai import protocol

from dlpatch.engines.lmdeploy.patches.training import require_release
from dlpatch.engines.lmdeploy.serving.bodies import body_error
from dlpatch.engines.lmdeploy.support import SUPPORT
from dlpatch.errors import UnsupportedError

__all__ = ["gate"]

# Clients of Anthropic's API and of the Responses API send many fields of their own, so those are not here.
_SCHEMAS: dict[str, Any] = {
    "/v1/chat/completions": protocol.ChatCompletionRequest,
    "/v1/completions": protocol.CompletionRequest,
    "/generate": protocol.GenerateReqInput,
    "/pooling": protocol.PoolingRequest,
}
_CONTROLS = ("/wakeup", "/update_weights", "/update_weights_from_distributed")


async def gate(request: Request) -> AsyncIterator[None]:
    """A FastAPI dependency. It answers a refusal as lmdeploy answers a body that does not fit its schema."""
    path = request.scope["route"].path
    try:
        if path == "/update_weights_from_ipc":
            SUPPORT.require("checkpoint_engine")
        if request.method == "POST":
            if "weights" in path:
                require_release("new weights")
            await _check_body(path, request)
        yield
    except UnsupportedError as error:
        _refuse(str(error))
    except Exception as error:
        # These endpoints do not catch the engine's refusals, which lose their class between processes.
        is_remote = type(error) is Exception and path in _CONTROLS
        if not (is_remote or (path == "/pooling" and isinstance(error, ValueError))):
            raise
        _refuse(str(error))


async def _check_body(path: str, request: Request) -> None:
    try:
        body = await request.json()
    except ValueError:
        return  # FastAPI reports it, if the endpoint takes a body.
    if not isinstance(body, dict):
        return
    schema = _SCHEMAS.get(path)
    if problem := body_error(path, body, schema.model_fields if schema else None):
        _refuse(problem)
    if schema:
        # The endpoints fail on a null in several fields that their schemas allow it in. Only for the length
        # does it mean more than the default. FastAPI goes on to validate this same dict.
        for name in [name for name, value in body.items() if value is None and name != "max_tokens"]:
            del body[name]


def _refuse(message: str) -> NoReturn:
    raise RequestValidationError([{"type": "value_error", "loc": ("body",), "msg": message}])
