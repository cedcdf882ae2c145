"""Defines what the start of an engine needs to know of a comparison with a lock."""

from dataclasses import dataclass, field

__all__ = ["Judgement", "RefusedFeature"]


@dataclass(frozen=True)
class RefusedFeature:
    name: str
    refusal: str
    #: The functions that are to raise the refusal.
    entries: list[str]
    #: The patches that are to be skipped, each as its id and its target.
    patches: list[str]


@dataclass(frozen=True)
class Judgement:
    """A judgement holds the message that refuses an installed engine, or what it runs with."""

    refusal: str | None = None
    warning: str | None = None
    features: list[RefusedFeature] = field(default_factory=list)
    #: For each replacement whose own comparison must pass: its id, its target, and a name for that result.
    to_compare: list[tuple[str, str, str]] = field(default_factory=list)
