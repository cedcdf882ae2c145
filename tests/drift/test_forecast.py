"""For generated packs and generated changes of a toy engine, `check` says what then happens."""

import json

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support.workshop import Workshop

ENGINE = """
class Item:
    def __init__(self): self.{field} = 1
    def {method}: return 1
def {helper}: return 1
def {target}: return {result}
def run(): return {call}
"""
LOCKED = {
    "field": "size",
    "method": "count(self, step=1)",
    "helper": "helper(a, b=1)",
    "target": "target(a, b=1)",
    "result": "a + b",
    "call": "target(1, b=2)",
}
# The engine's own call follows its signature, and passes every argument, as some caller may.
CHANGES = [
    {},
    {"field": "width"},
    *({"method": text} for text in ("total(self, step=1)", "count(self)", "count(self, unit, step=1)")),
    {"method": "count(self, step=1, unit=0)"},
    *({"helper": text} for text in ("assist(a, b=1)", "helper(a)", "helper(a, *, b=1)", "helper(x, b=1)")),
    *({"helper": text} for text in ("helper(a, b=1, c=2)", "helper(a, b, c)")),
    {"target": "target(a, b=1, c=0)", "call": "target(1, b=2, c=0)"},
    {"target": "target(a, n=1)", "result": "a + 2", "call": "target(1, n=2)"},
    {"target": "goal(a, b=1)", "call": "goal(1, b=2)"},
    {"result": "a + b + 1"},
]
PATCHES = {
    "wrap": ["(original, *args, **kwargs): {uses}; return original(*args, **kwargs)"],
    "replace": ["(a, b=1): {uses}; return a + b"],
    "build": ["(original):\n def built(a, b=1): {uses}; return a + b\n return built"],
}
PATCHES["wrap"] += ["(original, a, b=1): {uses}; return original(a, b)"]
USES = [
    "core.Item().size",
    "core.Item().count()",
    "core.Item().count(step=2)",
    "core.helper(1)",
    "core.helper(1, 2)",
    "core.helper(a=1, b=2)",
]
# The patched engine works if it starts, and answers as it does alone.
OUTCOME = """
import subprocess, sys
alone = subprocess.run([sys.executable, "-c", "import toy.core; print(toy.core.run())"], capture_output=True)
import acme, toy.core
assert toy.core.run() == int(alone.stdout)
"""

packs = st.tuples(
    st.sampled_from([(kind, body) for kind, bodies in PATCHES.items() for body in bodies]),
    st.lists(st.sampled_from(USES), max_size=3, unique=True),
)


def assert_agreement(folder, pack, changes):
    shop, ((kind, body), uses) = Workshop(folder), pack
    code = "def patch" + body.format(uses="; ".join(["from toy import core", *uses]))
    shop.pack(f"@pack.{kind}('toy.core:target', reason='Test.')\n{code}")
    shop.lock(shop.wheel("1.0", ENGINE.format(**LOCKED)))
    new = ENGINE.format(**LOCKED | {key: text for change in changes for key, text in change.items()})
    (release,) = json.loads(shop.check(shop.wheel("2.0", new), "--json").stdout)["releases"]
    shop.install("2.0", new)
    # Without the lock, nothing but the change itself can stop the engine.
    shop.lock_file.unlink()
    done = shop.python(OUTCOME)
    assert release["would_run"] == (done.returncode == 0), f"{code}\n{new}\n{done.stderr}"


def changes_of(*keys):
    return st.sampled_from([change for change in CHANGES if not change or next(iter(change)) in keys])


changes = st.tuples(changes_of("field", "method", "helper"), changes_of("target", "result"))
OPTIONS = {"derandomize": True, "deadline": None, "database": None, "phases": [Phase.generate]}


@pytest.mark.parametrize("examples", [20, pytest.param(300, marks=pytest.mark.long)])
def test_the_verdict_is_the_outcome(tmp_path_factory, examples):
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck), **OPTIONS)
    @given(packs, changes)
    def agree(pack, change):
        assert_agreement(tmp_path_factory.mktemp("forecast"), pack, change)

    agree()


@pytest.mark.parametrize(
    "patch",
    [
        "@pack.wrap('toy.core:target', reason='Test.')\ndef narrow(original, a): ...",
        "@pack.build('toy.core:target', reason='Test.')\ndef make(original): return lambda a: 0",
    ],
)
def test_a_patch_that_never_fitted_cannot_be_locked(shop, patch):
    shop.pack(patch)
    done = shop.dlpatch("lock", shop.wheel("1.0", ENGINE.format(**LOCKED)), "--pack", "acme")
    assert done.returncode == 2 and "does not accept" in done.stderr
