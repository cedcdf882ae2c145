"""Words the refusal of a request field that an engine would drop without a word, or cannot hold."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from dlpatch.errors import suggestion

__all__ = ["is_set", "unfit_value", "unknown_field"]

_LARGEST_FLOAT32 = 3.4e38
_SURROGATE = re.compile("[\ud800-\udfff]")

# OpenAI's clients send these for its own records. They have no bearing on the answer.
_BOOKKEEPING = frozenset(
    [
        "metadata",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    ]
)
# Many clients spell out OpenAI's defaults, which a server without the field follows anyway.
_DEFAULTS: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "n": 1,
    "parallel_tool_calls": True,
    "presence_penalty": 0,
}


def unknown_field(
    body: Mapping[str, Any], known: Collection[str], engine: str, prefix: str = ""
) -> str | None:
    """Returns the refusal of the first field in `body` that is not `known` and asks for something, or None.

    `prefix` is the path of `body` within the request, such as `sampling_params.`.
    """
    for name, value in body.items():
        if name in known or name in _BOOKKEEPING or value is None or value == _DEFAULTS.get(name):
            continue
        shown = ascii(name)[1:-1][:80]
        return (
            f"This route of {engine} has no field `{prefix}{shown}`{suggestion(shown, known)}, "
            "and would ignore it. Leave it out."
        )
    return None


def is_set(value: Any) -> bool:
    """Says whether a field that is off by default asks for anything. A list has an entry for each prompt."""
    if isinstance(value, list):
        return any(item is not None and item != [] for item in value)
    return value is not None and not (isinstance(value, (str, int, float, dict)) and not value)


def unfit_value(body: Mapping[str, Any], prefix: str = "") -> str | None:
    """Returns the refusal of the first field whose value no tensor, tokenizer or message can hold, or None.

    Python's JSON parser takes NaN, integers of any size, and halves of surrogate pairs.
    """
    for name, value in body.items():
        if problem := _unfit_number(value) or _unfit_anywhere(value):
            return (
                f"The field `{prefix}{ascii(name)[1:-1][:80]}` holds {problem}. Correct it, or leave it out."
            )
    return None


def _unfit_number(value: Any) -> str | None:
    """Looks only at numbers and lists of integers. Within a JSON schema, any number may stand."""
    if isinstance(value, float) and abs(value) > _LARGEST_FLOAT32:
        return "a number beyond the range of float32"
    integers = value if _is_list_of_integers(value) else [value] if isinstance(value, int) else [0]
    return None if -(2**63) <= min(integers) <= max(integers) < 2**63 else "an integer of more than 64 bits"


def _unfit_anywhere(value: Any) -> str | None:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list) and not _is_list_of_integers(item):
            pending += item
        elif isinstance(item, float) and math.isnan(item):
            return "NaN"
        elif isinstance(item, str) and not item.isascii() and _SURROGATE.search(item):
            return "half of a surrogate pair, which is not text"
    return None


def _is_list_of_integers(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}
