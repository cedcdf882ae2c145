"""Decides whether one callable accepts every call that another accepts."""

from __future__ import annotations

from collections.abc import Iterator
from inspect import Parameter, Signature

__all__ = ["after_first", "find_rejected_call", "receiver_unnamed", "without_annotations"]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_ANY_NAME = "any_other_keyword"


def find_rejected_call(original: Signature, candidate: Signature) -> str | None:
    """Describes a call that `original` accepts and `candidate` rejects. Returns None if there is none."""
    for count, keywords in _probe_calls(original, candidate):
        if _accepts(original, count, keywords) and not _accepts(candidate, count, keywords):
            names = [p.name for p in original.parameters.values() if p.kind in _POSITIONAL]
            positional = [*names, *["..."] * count][:count]
            return f"({', '.join([*positional, *(f'{name}=...' for name in keywords)])})"
    return None


def after_first(signature: Signature) -> Signature | None:
    """Returns the signature without its first positional parameter, or None if it has none."""
    parameters = list(signature.parameters.values())
    if parameters and parameters[0].kind in _POSITIONAL:
        return signature.replace(parameters=parameters[1:])
    return signature if parameters and parameters[0].kind is Parameter.VAR_POSITIONAL else None


def receiver_unnamed(signature: Signature) -> Signature:
    """Makes `self` positional-only. Nobody passes it by keyword, so a patch may give it any name."""
    parameters = list(signature.parameters.values())
    if parameters and parameters[0].kind is Parameter.POSITIONAL_OR_KEYWORD:
        parameters[0] = parameters[0].replace(kind=Parameter.POSITIONAL_ONLY)
    elif parameters and parameters[0].kind is Parameter.VAR_POSITIONAL:
        # A decorator's (*args, **kwargs) is still always given one.
        parameters.insert(0, Parameter("_receiver", Parameter.POSITIONAL_ONLY))
    return signature.replace(parameters=parameters)


def without_annotations(signature: Signature) -> Signature:
    """Returns the signature without annotations, which dlpatch never compares."""
    parameters = [p.replace(annotation=Parameter.empty) for p in signature.parameters.values()]
    return signature.replace(parameters=parameters, return_annotation=Signature.empty)


def _probe_calls(original: Signature, candidate: Signature) -> Iterator[tuple[int, list[str]]]:
    """Yields the minimal call for each count of positional arguments, and that call plus each keyword.

    Keywords fail independently, so these cover every case.
    """
    both = [*original.parameters.values(), *candidate.parameters.values()]
    extras = [*dict.fromkeys(p.name for p in both if p.kind in _NAMED), _ANY_NAME]
    positional = [p for p in original.parameters.values() if p.kind in _POSITIONAL]
    keyword_only = [p for p in original.parameters.values() if p.kind is Parameter.KEYWORD_ONLY]
    most = max(len(positional), sum(p.kind in _POSITIONAL for p in candidate.parameters.values()))
    for count in range(most + 2):
        needed = [p.name for p in (*positional[count:], *keyword_only) if p.default is Parameter.empty]
        yield count, needed
        for extra in extras:
            if extra not in needed:
                yield count, [*needed, extra]


def _accepts(signature: Signature, count: int, keywords: list[str]) -> bool:
    # Not Signature.bind: its verdict on positional-only names beside **kwargs varies by Python version.
    parameters = list(signature.parameters.values())
    kinds = {p.kind for p in parameters}
    positional = [p for p in parameters if p.kind in _POSITIONAL]
    if count > len(positional) and Parameter.VAR_POSITIONAL not in kinds:
        return False
    given = {p.name for p in positional[:count]}
    named = {p.name for p in parameters if p.kind in _NAMED}
    for keyword in keywords:
        if keyword in given if keyword in named else Parameter.VAR_KEYWORD not in kinds:
            return False
    given |= named.intersection(keywords)
    return all(
        p.name in given or p.default is not Parameter.empty
        for p in parameters
        if p.kind in _POSITIONAL or p.kind in _NAMED
    )
