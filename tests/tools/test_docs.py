"""The generated regions of the docs are current, and say what the support tables and the record say."""

import re
import shutil

import griffe
import pytest

import dlpatch
from dlpatch.engines.shared.features import TITLES
from dlpatch.engines.shared.support import WORKS, Absent, Refused, Support, Works
from tests.support.processes import ROOT, python
from tools.docs.api import describe, patching_api
from tools.docs.features import engine_details, feature_cell, model_cell
from tools.docs.regions import GENERATORS, pages
from tools.evidence import Setup

ABSENT, REFUSED = Absent("It has no such field."), Refused("It has no op.", "Leave it out.")


def support(rows):
    return Support("Toy", dict.fromkeys(TITLES, WORKS) | rows)


def test_the_docs_are_current():
    assert python("-m", "tools.docs", "--check", cwd=ROOT).stdout == ""


@pytest.mark.parametrize("name", GENERATORS)
def test_some_page_shows_each_generated_table(name):
    assert any(f"cog.out({name}())" in page.read_text(encoding="utf-8") for page in pages())


def test_a_stale_region_is_found_in_any_folder_and_rewritten(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    (tmp_path / "README.md").write_text("No region.\n")
    page = tmp_path / "docs/use/deep.md"
    page.parent.mkdir(parents=True)
    stale = "Before.\n<!-- [[[cog cog.out(variables()) ]]] -->\nStale.\n<!-- [[[end]]] -->\nAfter.\n"
    page.write_text(stale)

    assert "deep.md is stale" in python("-m", "tools.docs", "--check", cwd=tmp_path, code=1).stdout
    assert page.read_text() == stale
    python("-m", "tools.docs", cwd=tmp_path)
    before, after = stale.split("Stale.\n")
    text = page.read_text()
    assert text.startswith(f"{before}| Variable |") and text.endswith(f" |\n{after}")
    assert "| `DLPATCH_VENDOR` |" in text


@pytest.mark.parametrize(
    ("rows", "word"),
    [
        ({}, "yes"),
        ({"n": Works("At most 8.")}, "partly"),
        ({"n": REFUSED}, "refused"),
        ({"n": ABSENT}, "n/a"),
        ({"completions:n": REFUSED}, "partly"),
        ({"mistral:n": ABSENT}, "partly"),
        ({"n": ABSENT, "chat:n": WORKS}, "partly"),
        ({"offline:n": ABSENT, "server:n": REFUSED}, "refused"),
    ],
)
def test_a_cell_sums_up_every_interface_and_family(rows, word):
    assert feature_cell(support(rows), "n") == word


def test_an_engines_section_has_its_reasons_notes_interfaces_and_own_rows():
    rows = {
        "offline:seed": ABSENT,
        "completions:seed": REFUSED,
        "pooling": Works("Only a | b."),
        "fp8": REFUSED,
        "sleep": Works(title="Sleep mode"),
    }
    lines = engine_details(support(rows)).splitlines()
    assert [line for line in lines if line and "---" not in line] == [
        "## Toy",
        "| Where the interfaces differ | Offline | Chat | Completions |",
        f"| {TITLES['seed']} | n/a | yes | refused |",
        "| Works | Limits |",
        f"| {TITLES['pooling']} | Only a \\| b. |",
        "| Sleep mode |  |",
        "| Refused | Why, and what to do |",
        f"| {TITLES['fp8']}; {TITLES['seed']}, in completions | It has no op. Leave it out. |",
        "| Not in Toy | Why |",
        f"| {TITLES['seed']}, offline | It has no such field. |",
    ]


def test_the_api_reference_shows_a_class_without_its_private_parts():
    source = '''
class Cache(Base):
    """A cache."""
    limit: ClassVar[int | None] = 8
    """The most entries."""
    entries: list = field(default_factory=list)
    _hits = 0
    @classmethod
    def open(cls, path: str, *, mode="r") -> Cache:
        """Opens one.

        It may fail.
        """
    def _evict(self): ...
'''
    text = describe(griffe.visit("toy", ROOT / "toy.py", source)["Cache"], "## Cache")
    assert [line for line in text.splitlines() if line and "---" not in line] == [
        "## Cache",
        "A cache.",
        "It derives from `Base`.",
        "| Attribute | Type | Default | Meaning |",
        "| `limit` | `int \\| None` | `8` | The most entries. |",
        "| `entries` | `list` |  |  |",
        "- `open(path: str, *, mode='r') -> Cache` (class method)",
        "  Opens one. It may fail.",
    ]


@pytest.mark.parametrize("name", [*dlpatch.__all__, *dlpatch.errors.__all__])
def test_the_api_reference_has_every_exported_name(name):
    assert re.search(rf"^(## `dlpatch\.|\| `){name}`", patching_api(), re.MULTILINE)


def test_a_model_cell_shows_only_runs_of_its_own_release_and_vendor():
    record = {
        Setup("toy", "2", "card", "simulated", "2.8.0"): {"llama": True, "awq": False},
        Setup("toy", "2", "card", "simulated", "2.9.0"): {"awq": True},
        Setup("toy", "1", "card", "hardware", "2.9.0"): {"llama": True, "qwen2": True},
        Setup("toy", "2", "cpu", "hardware", "2.9.0"): {"llama": True, "qwen2": True},
    }
    cells = [model_cell(record, "toy", "2", "card", family) for family in ("llama", "awq", "qwen2")]
    assert cells == ["simulated", "fails", "not run"]
