"""The requests that are sent: each is a route's ordinary request with a few other fields."""

import itertools
import random
from dataclasses import dataclass, replace

from tests.engines.guarantees.fuzzing import values
from tests.engines.guarantees.fuzzing.dialect import NO_EXAMPLE, Grammar, Invalid, Refused, Route

UNKNOWN = "no_such_field"
MOST_FIELDS = 4


@dataclass(frozen=True)
class Case:
    route: Route
    drawn: dict
    is_example: bool = False

    def fields(self) -> dict:
        """Returns all fields by their dotted names, with values that may be `Invalid` or a `Grammar`."""
        needed = {key: value for name in self.drawn for key, value in self.route.fields[name].needs.items()}
        return {**self.route.base, **needed, **self.drawn}

    def body(self) -> dict:
        body = {}
        for name, value in self.fields().items():
            outer, _, inner = name.rpartition(".")
            (body.setdefault(outer, {}) if outer else body)[inner] = plain(value)
        return body

    def parts(self) -> list["Case"]:
        """Returns the cases that have only some of these fields, the smallest first, and then this one."""
        subsets = (s for size in range(1, len(self.drawn)) for s in itertools.combinations(self.drawn, size))
        return [*(Case(self.route, {name: self.drawn[name] for name in names}) for names in subsets), self]

    def is_endless(self) -> bool:
        """Says whether the answer may run to the end of the context."""
        options = {getattr(self.route.fields[name], "option", None): v for name, v in self.drawn.items()}
        limits = [options.get(name, 1) for name in ("max_tokens", "max_completion_tokens")]
        return any(limit is None or (isinstance(limit, int) and limit > 100) for limit in limits)


def plain(value):
    return value.value if isinstance(value, (Invalid, Grammar)) else value


class Space:
    """The cases of one route, given the schema of each field that the installed release has."""

    def __init__(self, route, schema):
        self.unaccounted = sorted(schema.keys() - route.fields.keys())
        fields = {name: account for name, account in route.fields.items() if name in schema}
        for name, account in fields.items():
            if isinstance(account, Refused):
                fields[name] = replace(account, harmless=[*account.harmless, schema[name].get("default")])
        for prefix in sorted({name[: name.rfind(".") + 1] for name in fields}):
            fields[prefix + UNKNOWN] = Refused(1, only_listed=True)
        self.route = replace(route, fields=fields)
        self.values = {name: values.values_of(name, one, schema.get(name)) for name, one in fields.items()}

    def examples(self) -> list[Case]:
        return [
            Case(self.route, {name: account.example}, is_example=True)
            for name, account in self.route.fields.items()
            if account.example is not NO_EXAMPLE
        ]

    def contradictions(self) -> list[Case]:
        listed = [*values.contradictions(self.route.fields), *self.route.combinations]
        return [Case(self.route, dict(one)) for one in listed if one.keys() <= self.route.fields.keys()]

    def each_value(self) -> list[Case]:
        return [Case(self.route, {name: value}) for name, some in self.values.items() for value in some]

    def draw(self, rng: random.Random) -> Case:
        """Most edge values are refused, so half of the values are examples, and few fields are `Refused`."""
        names = [name for name, some in self.values.items() if some]
        weights = [0.1 if isinstance(self.route.fields[name], Refused) else 1 for name in names]
        chosen = rng.choices(names, weights, k=rng.randint(1, MOST_FIELDS))
        return Case(
            self.route, {name: rng.choice(self.values[name][: rng.choice([1, None])]) for name in chosen}
        )
