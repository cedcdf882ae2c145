"""`dlpatch lock` and `dlpatch check` on a small engine."""

import json

import pytest

from tests.support.workshop import verdicts, write_files

CORE = """
    LIMIT = 8
    def wrapped(a, b=1): return a
    def replaced(a): return a
    def helper(a, b=1): return a
    class Base:
        def step(self, x): return x
        def untouched(self): return 0
"""
PACK = """
    from typing import TYPE_CHECKING
    if TYPE_CHECKING:
        from toy.core import OnlyInAnnotations

    pack.watch("toy.core:LIMIT")

    @pack.wrap("toy.core:wrapped", reason="Test.")
    def outer(original, *args: "OnlyInAnnotations", **kwargs):
        from toy import core
        return core.helper(original(*args, **kwargs))

    @pack.replace("toy.core:replaced", reason="Test.")
    def substitute(a):
        from acme_classes import Child
        return Child().step(a)

    @pack.wrap("json:dumps", reason="Outside the engine, so not locked.")
    def elsewhere(original, *args, **kwargs): return original(*args, **kwargs)
"""
CLASSES = """
    from toy.core import Base
    class Mixin:
        def step(self, x): return x
    class Child(Mixin, Base):
        def own(self): ...
"""


@pytest.fixture
def locked(lock_once):
    return lock_once(PACK, CORE, acme_classes=CLASSES)


def records(done):
    return {record["seam"]: record for record in json.loads(done.stdout)["seams"]}


def test_the_seams_are_targets_watches_imports_and_overrides(locked):
    done = locked.check(locked.wheel("1.1", CORE), "--json")
    assert done.returncode == 0
    assert {seam: (r["verdict"], r["patches"]) for seam, r in records(done).items()} == {
        "toy:core": ("ok", ["acme.outer"]),
        "toy.core:LIMIT": ("ok", ["acme"]),
        "toy.core:wrapped": ("ok", ["acme.outer"]),
        "toy.core:helper": ("ok", ["acme.outer"]),
        "toy.core:replaced": ("ok", ["acme.substitute"]),
        "toy.core:Base": ("ok", ["acme.substitute"]),
        "toy.core:Base.step": ("ok", ["acme.substitute"]),
    }


@pytest.mark.parametrize(
    ("old", "new", "seam", "verdict", "code", "refused"),
    [
        ("wrapped(a, b=1): return a", "wrapped(a, b=1): return b", "wrapped", "body", 0, False),
        ("helper(a, b=1): return a", "helper(a, b=1): return b", "helper", "body", 0, False),
        ("replaced(a): return a", "replaced(a): return 0", "replaced", "body", 1, True),
        ("return x", "return -x", "Base.step", "body", 1, True),
        ("LIMIT = 8", "LIMIT = 9", "LIMIT", "body", 1, True),
        ("wrapped(a, b=1)", "wrapped(a, b=1, c=2)", "wrapped", "signature", 1, False),
        ("wrapped(a, b=1)", "wrapped(a, b=2)", "wrapped", "signature", 1, False),
        ("wrapped(a, b=1)", "wrapped(a, c=2, b=1)", "wrapped", "signature", 1, False),
        ("wrapped(a, b=1)", "wrapped(a, *, b=1)", "wrapped", "signature", 1, False),
        ("def wrapped", "async def wrapped", "wrapped", "signature", 1, True),
        ("replaced(a)", "replaced(a, b=1)", "replaced", "signature", 1, True),
        ("step(self, x)", "step(self, x, y=1)", "Base.step", "signature", 1, True),
        ("helper(a, b=1)", "helper(a, c=2, b=1)", "helper", "signature", 1, False),
        ("helper(a, b=1)", "helper(a, b)", "helper", "signature", 1, True),
        ("def helper", "def renamed", "helper", "missing", 1, True),
        ("def step", "def renamed", "Base.step", "missing", 1, True),
        ("def wrapped(a, b=1): return a", "wrapped = make()", "wrapped", "unresolved", 2, True),
        ("def wrapped(a, b=1): return a", "from numpy import wrapped", "wrapped", "unresolved", 2, True),
    ],
)
def test_verdicts(locked, old, new, seam, verdict, code, refused):
    done = locked.check(locked.wheel("1.1", CORE.replace(old, new)), "--json")
    record = records(done)[f"toy.core:{seam}"]
    assert (record["verdict"], done.returncode, record["refused"]) == (verdict, code, refused)


def test_a_name_has_moved_only_if_it_is_new_in_exactly_one_module(shop):
    shop.pack('pack.watch("toy.core:C.f")')
    home = "class C:\n def f(self): pass"
    shop.lock(shop.wheel("1.0", home, old=home))
    moved = shop.check(shop.wheel("1.1", "", old=home, new=home, user="from toy.new import C"))
    assert "it moved to toy.new:C.f" in moved.stdout
    for wheel in (shop.wheel("1.2", "", old=home), shop.wheel("1.3", "", one=home, two=home)):
        assert verdicts(shop.check(wheel, "--json")) == {"toy.core:C.f": "missing"}
    assert verdicts(shop.check(shop.wheel("1.4", "from .new import C", new=home), "--json")) == {
        "toy.core:C.f": "ok"
    }


def test_the_report_shows_patches_signatures_and_diffs(locked):
    changed = CORE.replace("wrapped(a, b=1)", "wrapped(a, n=0, b=1)").replace("LIMIT = 8", "LIMIT = 9")
    lines = [line.strip() for line in locked.check(locked.wheel("1.1", changed)).stdout.splitlines()]
    assert lines[0] == "toy 1.1 against 1.0 in the lock of pack acme"
    place = "wrapped by acme.outer (acme.py:10, acme.py:13)"
    for line in (place, "`n` is inserted in the middle", "-8", "+9"):
        assert line in lines
    assert "positional callers break from `b` on" in lines
    assert lines[-1] == (
        "Drift: of 7 seams, 1 has other code and 1 has another signature. It would be refused at run time."
    )


def test_a_finding_shows_when_its_patches_can_be_removed(locked):
    conditions = {"acme.outer": "The engine calls the helper.", "acme.substitute": "It has a hook."}
    pack = PACK
    for target, condition in zip(("wrapped", "replaced"), conditions.values(), strict=True):
        pack = pack.replace(f':{target}", ', f':{target}", remove_when={condition!r}, ')
    locked.pack(pack)
    changed = locked.wheel("1.1", CORE.replace("return a", "return 0").replace("LIMIT = 8", "LIMIT = 9"))

    found = records(locked.check(changed, "--json"))
    assert found["toy.core:wrapped"]["remove_when"] == {"acme.outer": conditions["acme.outer"]}
    assert found["toy.core:LIMIT"]["remove_when"] == {}
    assert found["toy.core:helper"]["remove_when"] == {}, "the patch only imports it"
    output = locked.check(changed, "--github").stdout
    paragraphs = output.split("\n\n")
    (drift,) = [text for text in paragraphs if text.startswith("  body  toy.core:replaced")]
    assert drift.endswith("\n      remove acme.substitute when: It has a hook.")
    assert "(acme.py:10)\n      remove acme.outer when: The engine calls the helper." in output
    assert "%0Aremove acme.substitute when: It has a hook." in output


def test_annotations_point_at_the_patch(locked):
    done = locked.check(
        locked.wheel("1.1", CORE.replace("def replaced", "def gone")), "--github", GITHUB_WORKSPACE=""
    )
    (annotation,) = [line for line in done.stdout.splitlines() if line.startswith("::")]
    line = (
        (locked.root / "acme.py")
        .read_text()
        .splitlines()
        .index('@pack.replace("toy.core:replaced", reason="Test.")')
    )
    title = "toy 1.1%3A missing toy.core%3Areplaced"
    assert annotation.startswith(f"::error file=acme.py,line={line + 1},title={title}::toy.core:replaced%0A")


def test_a_release_selects_its_patches_and_its_baseline(shop):
    shop.pack("""
        @pack.wrap("toy.core:old", versions="<2", reason="Test.")
        def before(original): from toy.core import old_helper
        @pack.wrap("toy.core:new", versions=">=2", reason="Test.")
        def after(original): ...
    """)
    first = shop.wheel("1.0", "old_helper = 0\ndef old(): pass")
    shop.lock(shop.wheel("2.5", "def new(): pass"))
    shop.lock(first)
    for version, baseline, seams in [
        ("0.9", "1.0", ["old", "old_helper"]),
        ("2.0rc1", "1.0", ["new"]),
        ("2.5.dev3+gabc", "2.5", ["new"]),
        ("2.5.post1", "2.5", ["new"]),
    ]:
        found = records(
            shop.check(shop.wheel(version, "old_helper = 0\ndef old(): pass\ndef new(): pass"), "--json")
        )
        assert {s: (r["baseline"], r["verdict"]) for s, r in found.items()} == {
            f"toy.core:{seam}": (baseline, "ok") for seam in seams
        }


def test_a_subclass_of_a_built_target_and_an_added_name_are_seams(shop):
    shop.pack("""
        @pack.build("toy.core:Base", reason="Test.")
        def subclass(original):
            class Child(original):
                def step(self, x): ...
            return Child
        @pack.add("toy.core:extra", reason="Test.")
        def extra(): ...
    """)
    shop.lock(shop.wheel("1.0", CORE))
    found = verdicts(
        shop.check(shop.wheel("1.1", CORE.replace("return x", "return 0") + "    extra = 1"), "--json")
    )
    assert found == {
        "toy.core": "ok",
        "toy.core:Base": "body",
        "toy.core:Base.step": "body",
        "toy.core:extra": "signature",
    }


def test_an_import_that_a_tested_release_lacks_is_taken_for_code_of_other_releases(shop):
    shop.pack("def for_version_two(): from toy.core import later")
    assert "imports toy.core:later, which no locked release has" in shop.lock(shop.wheel("1.0", "")).stderr
    assert shop.lock(shop.wheel("2.0", "later = 1")).stderr == ""
    assert [shop.check(shop.wheel(version, "")).returncode for version in ("1.5", "2.5")] == [0, 1]


def test_a_seam_that_was_never_locked_is_not_ok(locked):
    locked.pack(PACK + '    pack.watch("toy.core:Base.untouched")')
    done = locked.check(locked.wheel("1.0", CORE), "--json")
    assert (done.returncode, verdicts(done)["toy.core:Base.untouched"]) == (2, "unresolved")


def test_a_release_that_lacks_a_target_cannot_be_locked_and_nothing_is_written(locked):
    before = locked.lock_file.read_bytes()
    wheels = locked.wheel("1.1", CORE), locked.wheel("1.2", CORE.replace("def wrapped", "def gone"))
    done = locked.dlpatch("lock", *wheels, "--pack", "acme")
    assert done.returncode == 2
    assert "toy.core:wrapped (acme.outer) is missing" in done.stderr
    assert locked.lock_file.read_bytes() == before


@pytest.mark.parametrize(
    ("files", "given"),
    [
        ({"toy/version.py": "__version__ = '1.1'"}, "."),
        ({"toy/version.py": "__version__ = '1.1'"}, "toy"),
        ({"python/toy/__init__.py": "", "python/pyproject.toml": "[project]\nversion = '1.1'"}, "."),
        ({"src/toy/__init__.py": "", "PKG-INFO": "Version: 1.1"}, "."),
    ],
)
def test_source_folders(locked, files, given):
    package = next(iter(files)).rpartition("/")[0]
    root = write_files(locked.root / "checkout", {**files, f"{package}/core.py": CORE})
    done = locked.check(root / given)
    assert (done.returncode, done.stdout[:7]) == (0, "toy 1.1")


def test_a_folder_without_a_version_needs_the_variable(locked):
    root = write_files(locked.root / "checkout", {"toy/core.py": CORE})
    done = locked.check(root)
    assert done.returncode == 2
    assert "DLPATCH_VERSIONS=toy=VERSION" in done.stderr
    assert locked.check(root, DLPATCH_VERSIONS="toy=1.0").returncode == 0


def test_nothing_of_the_engine_or_torch_is_imported(locked):
    trap = "raise SystemExit('imported')"
    write_files(locked.install("1.0", CORE, __init__=trap), {"torch.py": trap})
    assert locked.check(locked.wheel("1.1", CORE, __init__=trap), locked.root / "site").returncode == 0


def test_without_the_option_every_known_pack_is_checked(locked):
    done = locked.dlpatch("check", locked.wheel("1.1", CORE), "--json", DLPATCH_PACKS="acme")
    assert [release["pack"] for release in json.loads(done.stdout)["releases"]] == ["acme"]


@pytest.mark.parametrize(
    ("pack", "module", "message"),
    [
        (PACK, "acme", "pack acme has no lock"),
        (PACK, "acme.py", "pack acme has no lock"),
        (PACK, "nowhere", "Cannot import nowhere"),
        (PACK, "json", "json makes no Pack"),
        ("import toy", "acme", "import them inside its patches"),
    ],
    ids=range(5),
)
def test_a_pack_that_cannot_be_checked(shop, pack, module, message):
    shop.pack(pack)
    done = shop.dlpatch("check", shop.wheel("1.0", CORE), "--pack", module, "--json")
    assert done.returncode == 2
    assert message in done.stderr
    assert message in json.loads(done.stdout)["errors"][0]
