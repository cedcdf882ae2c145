"""An installed engine is judged by its seams before it runs."""

import re

import pytest

from tests.support.workshop import write_files

CORE = "LIMIT = 8\ndef step(a, b=1): return a\n"
PACK = """
    pack.watch("toy.core:LIMIT")
    @pack.wrap("toy.core:step", reason="Test.")
    def double(original, *args, **kwargs): return 2 * original(*args, **kwargs)
"""
START = "import acme, toy.core; print(toy.core.step(21))"


@pytest.fixture(autouse=True)
def locked(lock_once):
    lock_once(PACK, CORE)


def warnings_of(done):
    assert done.stdout == "42\n", done.stderr
    return [line for line in done.stderr.splitlines() if "warning" in line]


@pytest.mark.parametrize("version", ["1.0", "1.0+vendor", "1.0.0rc1"])
def test_the_locked_code_runs_without_a_warning(shop, version):
    shop.install(version, CORE)
    assert warnings_of(shop.python(START)) == []


@pytest.mark.parametrize(
    ("version", "core", "words"),
    [
        ("2.0", CORE, "its seams are those of 1.0"),
        ("0.1", CORE, "its seams are those of 1.0"),
        ("2.0", CORE.replace("return a", "return +a"), "toy.core:step (body)"),
        ("1.0", CORE.replace("b=1", "b=1, c=2"), "toy.core:step (signature)"),
        ("1.0", CORE.replace("b=1", "n=0, b=1"), "toy.core:step (signature)"),
    ],
)
def test_other_code_runs_with_one_warning_when_its_seams_allow(shop, version, core, words):
    shop.install(version, core)
    (warning,) = warnings_of(shop.python(START))
    assert words in warning


@pytest.mark.parametrize(
    ("core", "words"),
    [
        (CORE.replace("8", "9"), "toy.core:LIMIT: body"),
        ("LIMIT = 8\nstep = eval('lambda a: a')", "toy.core:step: unresolved"),
        (CORE.replace("step", "walk"), "toy.core:step: missing (wrapped by acme.double)"),
    ],
)
def test_a_fork_that_keeps_the_version_is_refused_before_it_runs(shop, core, words):
    shop.install("1.0", core, __init__="print('started')")
    for script in (START, "import acme, dlpatch; dlpatch.apply('toy')"):
        done = shop.python(script)
        assert (done.returncode, done.stdout) == (1, "")
        assert words in done.stderr
        assert ("DLPATCH_DISABLE=acme.double" if "missing" in words else "DLPATCH_FORCE=1") in done.stderr


def test_force_turns_the_refusal_into_a_warning(shop):
    shop.install("1.0", CORE.replace("8", "9"))
    assert len(warnings_of(shop.python(START, DLPATCH_FORCE="1"))) == 1


def test_only_the_seams_of_patches_that_apply_count(shop):
    shop.pack(
        PACK + '    @pack.wrap("toy.core:rare", vendors=["cuda"], reason="Test.")\n    def rare(f): ...'
    )
    shop.lock(shop.wheel("1.0", CORE + "def rare(): pass"))
    shop.install("1.0", CORE)
    assert warnings_of(shop.python(START)) == []


def test_a_child_neither_reads_the_source_nor_warns_again(shop):
    shop.install("2.0", CORE)
    child = (
        "import sys, toy.core; print(toy.core.step(21)); assert 'dlpatch.drift.start.installed' not in "
        "sys.modules"
    )
    done = shop.python(
        f"import acme, toy, subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
    assert (done.returncode, len(warnings_of(done))) == (0, 1)


def test_an_engines_process_imports_no_http_library(shop):
    shop.install("2.0", CORE)
    done = shop.python(f"{START}; import sys; print({{'unearth', 'httpx2'}} & sys.modules.keys())")
    assert done.stdout == "42\nset()\n"


def test_the_verdict_is_cached_until_a_file_changes(shop):
    site = shop.install("1.0", CORE)

    def judged():
        done = shop.python(START + "; import sys; print('dlpatch.drift.start.installed' in sys.modules)")
        return done.stdout.split()[1:]

    assert [judged(), judged()] == [["True"], ["False"]]
    shop.lock(shop.wheel("1.1", CORE))
    assert [judged(), judged()] == [["True"], ["False"]]
    next(shop.root.glob("cache/dlpatch/verdicts/*")).write_text("[")
    assert judged() == ["True"]
    (site / "toy/core.py").write_text(CORE.replace("8", "9"))
    assert "toy.core:LIMIT" in shop.python(START).stderr


def test_a_cache_that_cannot_be_written_does_not_matter(shop):
    shop.install("1.0", CORE)
    assert warnings_of(shop.python(START, XDG_CACHE_HOME=str(shop.lock_file))) == []


def test_a_damaged_lock_is_refused_and_no_lock_goes_by_ranges(shop):
    shop.install("2.0", CORE.replace("8", "9"))
    shop.lock_file.write_text("format =")
    assert "acme.lock is damaged" in shop.python(START).stderr
    shop.lock_file.unlink()
    (warning,) = warnings_of(shop.python(START))
    assert "nothing checks what it watches" in warning


def test_a_lock_that_is_cut_short_is_refused(shop):
    shop.install("2.0", CORE.replace("8", "9"))
    shop.lock_file.write_text(shop.lock_file.read_text().partition('["toy.core:LIMIT"]')[0])
    assert "it is cut short" in shop.python(START).stderr


def test_an_unrelated_file_that_cannot_be_read_lifts_no_refusal(shop):
    shop.install("2.0", CORE.replace("LIMIT = 8", ""), generated="#" * (9 << 20))
    assert "DriftError" in shop.python(START).stderr


def test_lack_of_memory_is_no_pass_and_is_not_remembered(shop):
    shop.install("1.0", CORE)
    starved = "import ast\ndef parse(*_, **__): raise MemoryError\nast.parse = parse\n"
    assert "DriftError" in shop.python(starved + START).stderr
    assert warnings_of(shop.python(START)) == []


def test_without_a_home_no_folder_is_made_in_the_working_folder(shop):
    shop.install("1.0", CORE)
    stranger = "import pwd\ndef unknown(uid): raise KeyError(uid)\npwd.getpwuid = unknown\n"
    assert warnings_of(shop.python(stranger + START, HOME=None, XDG_CACHE_HOME=None)) == []
    assert not (shop.root / "~").exists()


def test_a_pack_without_a_lock_says_when_its_ranges_skip_every_patch(shop):
    shop.lock_file.unlink()
    shop.pack('@pack.wrap("toy.core:step", versions="<2", reason="Test.")\ndef old(original, *a): ...')
    shop.install("2.0", CORE)
    assert "No patch of the pack acme is for toy 2.0" in shop.python(START).stderr


@pytest.mark.parametrize(
    ("target", "engine", "words"),
    [("toy.core:stpe", "toy", "step"), ("toy.cor:step", "toy", "core"), ("vlm.core:step", "vlm", "vllm")],
)
def test_status_catches_a_misspelt_name(shop, target, engine, words):
    shop.lock_file.unlink()
    shop.install("1.0", CORE)
    pack = f"import dlpatch\n@dlpatch.Pack('acme', engine={engine!r}).wrap({target!r}, reason='Test.')\n"
    write_files(shop.root, {"acme.py": pack + "def patch(original, *args, **kwargs): ..."})
    done = shop.dlpatch("status", DLPATCH_PACKS="acme")
    assert re.search(f"did you mean.*{words}", done.stdout + done.stderr, re.IGNORECASE)
    assert done.returncode == (engine == "toy")
