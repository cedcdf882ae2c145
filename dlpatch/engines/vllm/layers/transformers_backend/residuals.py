"""Lets the norm after attention add the residual, as in vLLM's own models. That is one kernel, not two.

The op overwrites the residual, which is the layer's input. So only code of a known form is changed, in which
nothing else can read that tensor again. Any other keeps its separate addition.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from functools import cache
from types import MethodType
from typing import Any

from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm

__all__ = ["fuse_residuals"]

_PLAIN_LOOP = re.compile(
    r"\n    for .* in .*self\.layers.*:\n"
    r"        hidden_states = \w+\(hidden_states, (?!.*hidden_states).*\)\n    \S"
)
_PRE_NORM_LAYER = re.compile(
    r"(?P<before>def .*\n"
    r"    residual = hidden_states\n"
    r"    hidden_states = self\.\w+\(hidden_states\)\n"
    r"    \(?hidden_states, _\)? = self\.\w+\(.*\)\n)"
    r"    hidden_states = residual \+ hidden_states\n"
    r"    residual = hidden_states\n"
    r"    hidden_states = self\.(?P<norm>\w+)\(hidden_states\)\n"
)
_FUSED = r"\g<before>    hidden_states, residual = self.\g<norm>(hidden_states, residual)\n"


def fuse_residuals(decoder: Any) -> None:
    if not _PLAIN_LOOP.search(_source(decoder.__class__)):
        return
    # The first layer's input is the embedding, which the model may still hold.
    for layer in list(decoder.layers)[1:]:
        match = _PRE_NORM_LAYER.match(_source(layer.__class__))
        is_own = "forward" not in vars(layer)
        if match and is_own and isinstance(getattr(layer, match["norm"]), RMSNorm | GemmaRMSNorm):
            layer.forward = MethodType(_fused_forward(layer.__class__), layer)


@cache
def _source(cls: Any) -> str:
    """Returns `forward` with one statement to a line. It is empty if the function cannot be made from it."""
    function = inspect.unwrap(cls.forward)
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return ""
    if ast.get_docstring(definition):
        del definition.body[0]
    definition.decorator_list = []
    return "" if function.__closure__ else ast.unparse(definition)


@cache
def _fused_forward(cls: Any) -> Any:
    defined: dict[str, Any] = {}
    source = _PRE_NORM_LAYER.sub(_FUSED, _source(cls), count=1)
    # This module's `from __future__` applies to the code, so its annotations are not evaluated.
    code = compile(source, f"<{cls.__name__}.forward with a fused residual>", "exec")
    exec(code, inspect.unwrap(cls.forward).__globals__, defined)
    return defined.popitem()[1]
