"""The members of the engine's objects that a pack uses are seams, whether it lists them or not."""

import json

import pytest

CORE = """
    from dataclasses import dataclass
    @dataclass
    class Output:
        tokens: list[int]
        blocks: int = 0
    class Request:
        def __init__(self):
            self.salt = ""
            self.hidden = 0
        def size(self, padded=False): return 1
    class Scheduler:
        def __init__(self):
            self.running: list[Request] = []
        def schedule(self) -> Output: return Output([])
    class Base:
        device = "cuda"
        def helper(self): return 1
"""
PACK = """
    from typing import TYPE_CHECKING
    if TYPE_CHECKING:
        from toy.core import Request

    pack.uses("toy.core:Request.hidden")
    pack.uses("toy.core:Request.later", versions=">=2")

    def salt(request: "Request"):
        request.salt = str(request.size(padded=True))

    @pack.wrap("toy.core:Scheduler.schedule", reason="Test.")
    def log(original, self):
        from toy.core import Base, Output
        class Mine(Base):
            device = "xpu"
            def work(self): return self.helper()
        for request in self.running:
            salt(request)
        return Output(tokens=original(self).tokens, blocks=Mine().work())
"""


@pytest.fixture(autouse=True)
def locked(lock_once):
    lock_once(PACK, CORE)


def refused(shop, core, version="1.1"):
    report = json.loads(shop.check(shop.wheel(version, core), "--json").stdout)
    return [seam for seam in report["seams"] if seam["refused"]]


@pytest.mark.parametrize(
    ("member", "code"),
    [
        ("Output.tokens", "original(self).tokens"),
        ("Request.salt", "request.salt ="),
        ("Request.size", "request.size("),
        ("Request.hidden", "pack.uses("),
        ("Scheduler.running", "self.running"),
        ("Base.helper", "self.helper()"),
        ("Base.device", "class Mine"),
    ],
)
def test_a_rename_is_refused_at_the_packs_own_line(shop, member, code):
    found = refused(shop, CORE.replace(member.partition(".")[2], "renamed"))
    (seam,) = [seam for seam in found if seam["seam"] == f"toy.core:{member}"]
    assert seam["verdict"] == "missing"
    assert code in (shop.root / seam["file"]).read_text().splitlines()[seam["line"] - 1]


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("padded=False): return 1", "padded=False): return 2", False),
        ("size(self, padded=False)", "size(self, whole=False, padded=False)", False),
        ("size(self, padded=False)", "size(self, whole=False)", True),
        ("        blocks: int = 0", "        masks: int = 0\n        blocks: int = 0", False),
        ("        blocks: int = 0", "        masks: int\n        blocks: int = 0", True),
        ("self.hidden = 0", "pass\n        @property\n        def hidden(self): return 0", False),
    ],
)
def test_a_change_is_judged_by_what_the_pack_does(shop, old, new, breaks):
    assert bool(refused(shop, CORE.replace(old, new))) == breaks


def test_a_member_counts_from_the_start_of_its_range(shop):
    assert [seam["seam"] for seam in refused(shop, CORE, "2.0")] == ["toy.core:Request.later"]
