"""What a card refuses, after the tiling and definition files of CANN's ops.

Each module here holds the `OpRules` of one family of ops, and is found by itself. Nothing here may use the
kernels' limits: the two are checked against each other.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from dlpatch.vendors.ascend.simulator.rules.rule import Call, Card, OpRules, Rule

__all__ = ["Card", "all_rules", "broken_rule", "named_arguments", "refusal"]


@cache
def all_rules() -> Mapping[str, Sequence[Rule]]:
    """Returns the rules of each op."""
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    values = {id(value): value for module in modules for value in vars(module).values()}
    found: dict[str, list[Rule]] = {}
    for value in values.values():
        if isinstance(value, OpRules):
            found.setdefault(value.op, []).extend(value.rules)
    return found


@cache
def _rules_on(op: str, card: Card) -> list[Rule]:
    return [rule for rule in all_rules().get(op, ()) if rule.applies_to(card)]


def named_arguments(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every argument of a call of a torch op by its name, with the installed schema's defaults."""
    named = {argument.name: argument.default_value for argument in overload._schema.arguments}
    return {**named, **dict(zip(named, args, strict=False)), **kwargs}


def broken_rule(op: str, arguments: Mapping[str, Any], card: Card) -> Rule | None:
    """Returns the first rule that the call breaks on that card. It runs no arithmetic."""
    call = Call(card, arguments)
    return next((rule for rule in _rules_on(op, card) if not rule.holds(call)), None)


def refusal(op: str, arguments: Mapping[str, Any], card: Card) -> str | None:
    """Returns why the card refuses the call, with the rule's source and what the call was."""
    rule = broken_rule(op, arguments, card)
    if rule is None:
        return None
    given = ", ".join(f"{name}={_brief(value)}" for name, value in arguments.items() if value is not None)
    return f"{op} on {card}: {rule.text} ({rule.source}). The call had {given}"


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value[:8]))}{', ...' if len(value) > 8 else ''}]"
    if hasattr(value, "shape"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)
