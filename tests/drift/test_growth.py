"""Ten times the patches, releases or source cost about ten times the work, counted in calls."""

import pytest

from tests.support.processes import python
from tests.support.workshop import Workshop, write_files

COUNT = """
import cProfile, pstats, sys
from _dlpatch_entry import passive_import
with cProfile.Profile() as profile:
    {}
print(pstats.Stats(profile).total_calls)
"""
COMMAND = "passive_import(); from dlpatch.cli.main import main; assert not main({!r})"
MODULE = "".join(f"def f{i}(x): return x\n" for i in range(10))


def calls(shop, statement):
    done = shop.python(COUNT.format(statement))
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-1])


def with_patches(shop, count):
    modules = {f"m{j}": MODULE for j in range(count)}
    patch = '@pack.wrap("toy.m{0}:f{1}", reason="Test.")\ndef p{0}_{1}(original, x): return original(x)\n'
    shop.pack("".join(patch.format(j, i) for j in range(count) for i in range(10)))
    shop.install("1.0", "", **modules)
    return modules


def importing(shop, size):
    modules = with_patches(shop, size)
    return calls(shop, "import acme, " + ", ".join(f"toy.{name}" for name in modules))


def checking(shop, size):
    with_patches(shop, size)
    shop.lock("site")
    return calls(shop, COMMAND.format(["check", "site", "--pack", "acme"]))


def locking(shop, size):
    modules = with_patches(shop, 3)
    wheels = [str(shop.wheel(f"1.{minor}", "", **modules)) for minor in range(size)]
    return calls(shop, COMMAND.format(["lock", *wheels, "--pack", "acme"]))


def scanning(shop, size):
    shop.install("1.0", MODULE)
    uses = "from toy import core\n" + "".join(f"def g{i}(x): return core.f{i % 10}(x)\n" for i in range(50))
    write_files(shop.root, {f"plugin/p{j}.py": uses for j in range(size)})
    return calls(shop, COMMAND.format(["scan", "plugin", "site", "site"]))


@pytest.mark.slow
@pytest.mark.parametrize("work", [importing, checking, locking, scanning])
def test_the_work_grows_as_the_job_does(tmp_path, work):
    none, some, many = (work(Workshop(tmp_path / str(size)), size) for size in (1, 11, 101))
    assert many - none < 12 * (some - none)


@pytest.mark.slow
def test_check_holds_one_files_tree_at_a_time(shop):
    shop.pack('pack.watch("toy.core:f0")')
    shop.lock(shop.wheel("1.0", MODULE))
    script = "import resource; {}; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"

    def peak(count):
        wheel = shop.wheel(f"2.{count}", "", **{f"m{j}": MODULE + "a=1\n" * 20_000 for j in range(count)})
        command = COMMAND.format(["check", str(wheel), "--pack", "acme"]).replace("assert not ", "")
        statement = f"from _dlpatch_entry import passive_import; {command}"
        return int(python("-c", script.format(statement), cwd=shop.root, **shop.env).stdout.split()[-1])

    assert peak(10) < 1.5 * peak(1)


def test_a_deeply_nested_function_gets_a_verdict(shop):
    shop.pack('pack.watch("toy.core:f")')
    shop.lock(shop.wheel("1.0", "def f(x): ..."))
    branches = "".join(f"    elif x == {i}: return {i}\n" for i in range(300))
    assert shop.check(shop.wheel("2.0", f"def f(x):\n    if x is None: return\n{branches}")).returncode == 1
