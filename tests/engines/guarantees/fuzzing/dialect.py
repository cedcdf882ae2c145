"""What the property test needs to know of one engine's server: its routes, and what each field does."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from types import MappingProxyType

from tests.engines.guarantees.fuzzing import openapi
from tests.engines.harness.protocol import ENGINES

NO_EXAMPLE = object()


class Own(Enum):
    """Stands for something that the test has set up itself. A request holds no other address or path."""

    HOST = "host"
    PORT = "port"
    IMAGE_URL = "image URL"
    IMAGE_FILE = "image file"
    EMPTY_FOLDER = "empty folder"


@dataclass(frozen=True)
class Invalid:
    """A value that must be refused."""

    value: object


@dataclass(frozen=True)
class Grammar:
    """A value that lets the answer be only one of `texts`."""

    value: object
    texts: Sequence[str] = ("yes", "no")


@dataclass(frozen=True)
class Field:
    """What a field does. `example` must be answered, unless the field is `Refused`."""

    example: object = NO_EXAMPLE
    _: KW_ONLY
    values: Sequence = ()  # drawn besides the edge values of the field's type
    needs: Mapping = field(default_factory=dict)  # other fields, without which this one says nothing
    only_listed: bool = False  # no value is made from the type; always so for an address


@dataclass(frozen=True)
class Means(Field):
    """The field is this option of `judge.Asked`, which the answer must follow."""

    option: str = field(kw_only=True)


@dataclass(frozen=True)
class Keeps(Field):
    """The field leaves the tokens as they are. With the example, the reply has a value under `shows`."""

    shows: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class Changes(Field):
    """The field changes the answer in a way that the judge cannot follow. The example must change it."""


@dataclass(frozen=True)
class Refused(Field):
    """The example is refused, and so is any other value that is true and not the default or `harmless`."""

    harmless: Sequence = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Choice:
    """One answer of a reply. A route gives its text, its tokens or both."""

    text: str | None
    tokens: list[int] | None
    finish_reason: str | None


@dataclass(frozen=True)
class Route:
    path: str
    # The ordinary request: greedy, for `values.WORDS`. A dotted name is a field of an inner object.
    base: Mapping[str, object]
    # Returns the choices of a reply, given its JSON documents and whether they came as a stream.
    choices: Callable[[list, bool], list[Choice]]
    fields: Mapping[str, Field]
    # Fields that contradict each other, or meet at an edge. They are sent in every run.
    combinations: Sequence[Mapping[str, object]] = ()


@dataclass(frozen=True)
class Call:
    """A call of a route that does not generate. With `refusal`, it must get a 4xx that has these words."""

    path: str
    body: object = None
    refusal: str | None = None
    method: str = "POST"


class Dialect:
    routes: Sequence[Route]
    calls: Sequence[Call] = ()
    # The other routes that take more than GET, each with the reason why it is not called.
    not_called: Mapping[str, str] = MappingProxyType({})
    # Whether `ignore_eos` rules out the end token, instead of going on after it.
    ignore_eos_bars_the_end = False
    # What switches on the routes that a server does not have by default.
    server_arguments: Sequence[str] = ()
    environment: Mapping[str, str] = MappingProxyType({})

    def schema(self, document, route) -> dict[str, dict]:
        """Returns the JSON schema of each field of the route, from the server's OpenAPI document."""
        inner = {name.partition(".")[0] for name in route.base if "." in name}
        return openapi.request_fields(document, route.path, inner)


def load_dialect(engine) -> Dialect:
    return importlib.import_module(f"{__package__}.dialects.{engine}").dialect


def engines_with_a_dialect() -> list[str]:
    return [engine for engine in ENGINES if importlib.util.find_spec(f"{__package__}.dialects.{engine}")]
