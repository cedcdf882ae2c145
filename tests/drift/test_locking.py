"""`dlpatch lock` loses no release, overwrites no good record, and writes only the locks that it is given."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import environment, run
from tests.support.workshop import write_files

CORE = "def f(): return 1\n"


@pytest.fixture(autouse=True)
def locked(lock_once):
    lock_once('pack.watch("toy.core:f")', CORE)


def releases(shop):
    return re.findall(r'version = "(.*?)"', shop.lock_file.read_text())


def test_commands_that_run_at_once_all_count(shop):
    versions = [f"{major}.0" for major in range(2, 8)]
    command = [sys.executable, "-m", "dlpatch", "lock", "--pack", "acme"]
    wheels = [shop.wheel(version, CORE + "a = 1\n" * 5000) for version in versions]
    jobs = [subprocess.Popen([*command, w], cwd=shop.root, env=environment(**shop.env)) for w in wheels]
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    assert releases(shop) == ["1.0", *versions]


@pytest.mark.parametrize("core", [CORE + "<<<<<<< HEAD", "def __getattr__(name): ...", ""])
def test_a_source_that_cannot_be_read_leaves_the_record(shop, core):
    before = shop.lock_file.read_bytes()
    done = shop.dlpatch("lock", shop.wheel("1.0", core), "--pack", "acme")
    assert (done.returncode, shop.lock_file.read_bytes()) == (2, before)


def test_a_release_is_dropped_only_on_request(shop):
    shop.lock(shop.wheel("2.0", CORE))
    shop.lock(shop.wheel("3.0", CORE), "--only")
    assert releases(shop) == ["3.0"]


def test_a_link_stays_a_link(shop):
    shop.lock_file.symlink_to(shop.lock_file.rename(shop.root / "real.lock"))
    shop.lock(shop.wheel("2.0", CORE))
    assert shop.lock_file.is_symlink() and releases(shop) == ["1.0", "2.0"]


def test_two_branches_that_each_add_a_release_merge_line_by_line(shop):
    base = shop.lock_file.read_text()
    for name, wheel in [
        ("theirs", shop.wheel("1.2", CORE)),
        ("ours", shop.wheel("1.1", "def f(): return 2")),
    ]:
        shop.lock_file.write_text(base)
        shop.lock(wheel)
        write_files(shop.root, {"base": base, name: shop.lock_file.read_text()})
    run("git", "merge-file", "--union", "acme.lock", "base", "theirs", cwd=shop.root)
    assert shop.check(*shop.wheels.glob("*.whl")).returncode == 0


def test_the_lock_of_an_installed_pack_is_written_only_when_it_is_named(shop):
    installed = shop.root / "site-packages"
    entry = {"other-1.dist-info/entry_points.txt": "[dlpatch.packs]\nother = other"}
    pack = "import dlpatch\ndlpatch.Pack('other', engine='toy').watch('toy.core:f')"
    write_files(
        installed, {"other.py": pack, "other-1.dist-info/METADATA": "Name: other\nVersion: 1", **entry}
    )
    variables = {"PYTHONPATH": f"{installed}:{shop.env['PYTHONPATH']}", "DLPATCH_PACKS": "acme"}
    wheel = shop.wheel("2.0", CORE)
    assert shop.dlpatch("lock", wheel, **variables).returncode == 0
    assert releases(shop) == ["1.0", "2.0"] and not (installed / "other.lock").exists()
    assert "The pack other was left out" in shop.check(wheel, **variables).stdout
    shop.dlpatch("lock", wheel, "--pack", "other", **variables)
    assert (installed / "other.lock").exists()


NAMESAKES = """
    class Settings:
        def __getattr__(self, name): return 2
    class Runner:
        def __init__(self): self.limit = 1
    def plan(settings: Settings): return 1
    def run(runner: Runner): return 1
"""
NAMESAKES_PACK = """
    @pack.wrap("toy.core:plan", reason="Test.")
    def scale(original, settings): return original(settings) * settings.limit

    @pack.wrap("toy.core:run", reason="Test.")
    def bound(original, runner): return original(runner) * runner.limit
"""


def test_the_member_of_a_disabled_patch_is_not_taken_for_another_of_the_same_name(shop):
    shop.pack(NAMESAKES_PACK)
    shop.lock(shop.wheel("1.0", NAMESAKES))
    shop.install("1.0", NAMESAKES)
    script = "import acme, toy.core; print(toy.core.plan(toy.core.Settings()))"
    done = shop.python(script, DLPATCH_DISABLE="acme.bound")
    assert done.stdout == "2\n", done.stderr
