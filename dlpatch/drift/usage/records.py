"""The records of what code does with an engine's names."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from dlpatch.packs.patch import Site

__all__ = ["Call", "Guard", "Kind", "Usage"]

#: `patched` is a monkey patch, `built` what a `build` function returns, and `derived` its use of the
#: original.
#: `untyped` is an attribute of an object whose type is not known, and its seam is only that attribute's name.
#: So is that of `own`, which is a member that the code's own class defines, or `Class()` for its call.
#: The seam of `own import` is one of the code's own modules.
Kind = Literal[
    "imported",
    "member",
    "called",
    "overridden",
    "subclassed",
    "patched",
    "built",
    "derived",
    "untyped",
    "own",
    "own import",
]
#: `fallback` means that the code handles the name's absence. `version` means that it tests a version first.
#: `types` means that only annotations need it.
Guard = Literal["", "fallback", "version", "types"]


@dataclass(frozen=True)
class Call:
    """A call describes the arguments that one place passes, `self` included."""

    text: str
    positional: int = 0
    keywords: tuple[str, ...] = ()
    #: It also passes on the `*args` or `**kwargs` that its own function got.
    forwards: bool = False
    #: It also passes arguments that the source does not show.
    is_opaque: bool = False
    result: Literal["used", "awaited", "passed on"] = "used"


@dataclass(frozen=True)
class Usage:
    """A usage is one place in which code depends on one name of the engine."""

    seam: str
    kind: Kind
    module: str
    unit: str  # the top-level name whose definition holds it
    site: Site
    guard: Guard = ""
    #: An import that runs with its module, or whenever its function is called.
    runs: Literal["", "on import", "on call"] = ""
    #: A member is set here. `own` means on an object of the code's own class.
    sets: Literal["", "own", "engine"] = ""
    call: Call | None = None
    #: The signature of what takes the name's place, if the source shows it.
    signature: str | None = None
    #: That function calls the one whose place it takes.
    calls_original: bool = False
    #: For a subclass: the names that it or its other bases define.
    defines: tuple[str, ...] = ()

    def as_data(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Usage":
        call = data["call"] and Call(**data["call"] | {"keywords": tuple(data["call"]["keywords"])})
        fields: dict[str, Any] = {
            "site": Site(*data["site"]),
            "call": call,
            "defines": tuple(data["defines"]),
        }
        return cls(**data | fields)
