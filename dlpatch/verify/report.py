"""Prints the record of a model's verification, as text or as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

__all__ = ["as_json", "as_text"]


def as_json(record: dict[str, Any]) -> str:
    """A number that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None), indent=2)


def as_text(record: dict[str, Any]) -> str:
    paragraphs = (_heading, _table, _steps, _fallbacks, _notes, _verdict)
    return "\n\n".join(filter(None, ("\n".join(paragraph(record)) for paragraph in paragraphs)))


def _heading(record: dict[str, Any]) -> Iterator[str]:
    layers, whole = record["layers"], record["model_layers"]
    form = [f"{layers} of {whole} layers" if layers < whole else "", record["dtype"], record["quantisation"]]
    yield f"{record['model']} ({', '.join(filter(None, form))}) in {record['engine']}"
    details = ", ".join(map(" ".join, {**record["facts"], **record["versions"]}.items()))
    yield f"vendor {record['vendor']} on {record['device']} ({details})"
    yield from record["caveats"]
    if record["packs"]:
        yield f"with the packs {', '.join(record['packs'])}"


def _table(record: dict[str, Any]) -> Iterator[str]:
    yield "situation       tokens  median error  allowed  worst error  allowed  result"
    for one in record["situations"]:
        allowed = one["tolerance"]
        result = "WRONG" if one["problems"] else "ok" if one["happened"] else "did not apply"
        yield (
            f"{one['name']:15}{one['tokens']:>7}{one['median_error']:>14.1e}{allowed['median']:>9.1e}"
            f"{one['worst_error']:>13.1e}{allowed['worst']:>9.1e}  {result}"
        )
    scale = record["attention_scale"]
    if math.isfinite(scale["limit"]):
        yield (
            f"attention scale: {scale['error']:+.2%} off in {scale['phase']}, {scale['limit']:.2%} allowed  "
            + ("ok" if scale["passed"] else "WRONG")
        )


def _steps(record: dict[str, Any]) -> Iterator[str]:
    yield "what ran:"
    yield from (f"  {one['name']}: {one['detail']}" for one in record["situations"])


def _fallbacks(record: dict[str, Any]) -> Iterator[str]:
    yield "fallbacks:" if record["fallbacks"] else "fallbacks: none"
    yield from (f"  {one['op']}: {one['reason']}" for one in record["fallbacks"])


def _notes(record: dict[str, Any]) -> Iterator[str]:
    yield from record["notes"]


def _verdict(record: dict[str, Any]) -> Iterator[str]:
    if record["passed"]:
        yield "right"
        return
    yield from (
        f"{one['name']}: {problem}" for one in record["situations"] for problem in one["problems"][:1]
    )
    difference = record["first_difference"]
    yield difference["detail"]
    if difference["op"]:
        yield f"The {difference['op']} kernel differs from its reference in {difference['op_module']}."
        yield f"  Repeat that call: dlpatch verify --replay {difference['saved_call']}"
        yield f"  Avoid that kernel: DLPATCH_REFERENCE={difference['op']}"
    elif difference["layer"] is not None:
        suspects = (
            "a pack, the engine's model or its weights"
            if record["packs"]
            else "the engine's model or its weights"
        )
        yield f"No kernel differs from its reference by more than its tolerance, so look first at {suspects}."
    yield f"The output of both sides is in {record['logs']}."
    yield "WRONG"
