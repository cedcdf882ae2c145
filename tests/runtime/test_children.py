"""Child processes get the same patches as their parent."""

import sys

import pytest

from tests.support.project import PLUS_ONE

WORK = """
    import multiprocessing, subprocess, sys

    def call(function, queue):
        queue.put(function(1))

    def scale(x):
        import toy
        return toy.scale(x)

    def through(method, function=scale):
        context = multiprocessing.get_context(method)
        queue = context.Queue()
        child = context.Process(target=call, args=(function, queue))
        child.start()
        child.join()
        assert child.exitcode == 0
        return queue.get()

    def in_subprocess(x=1, code="import toy; print(toy.scale(1))", **options):
        return int(subprocess.run([sys.executable, "-c", code], check=True, stdout=-1, **options).stdout)
"""
# The main module imports no pack, and the pack's folder is on no child's path.
PARENT = """
    import os, subprocess, sys, work
    if __name__ == "__main__":
        sys.path.append(os.path.abspath("private"))
        import acme, dlpatch
        sys.path.pop()
"""


@pytest.fixture
def project(project):
    project.write({"work.py": WORK})
    project.pack(PLUS_ONE, folder=project.root / "private")
    return project


def parent(*lines):
    return PARENT + "".join(f"        {line}\n" for line in lines)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow), "forkserver"])
def test_children_and_grandchildren_are_patched_before_they_unpickle(project, method):
    project.python(
        parent(
            f"assert work.through({method!r}) == work.through({method!r}, work.in_subprocess) == 3",
            "import toy",
            f"assert work.through({method!r}, toy.scale) == 3",
            "dlpatch.revert()",
            f"assert work.through({method!r}) == work.in_subprocess() == 2",
        )
    )


def test_a_fork_server_that_started_before_dlpatch(project):
    project.python("""
        import sys, work
        if __name__ == "__main__":
            assert work.through("forkserver") == 2
            sys.path.append("private")
            import acme
            assert work.through("forkserver") == work.through("forkserver", work.in_subprocess) == 3
    """)


def test_a_child_of_a_shell_in_another_folder(project):
    command = f"cd / && {sys.executable} -c 'import toy; assert toy.scale(1) == 3'"
    project.python(parent(f"subprocess.run({command!r}, shell=True, check=True)"))


def test_a_pack_that_imports_its_engine_runs_it_once(project):
    project.write(
        {"toy/__init__.py": "import sys\nsys.runs = getattr(sys, 'runs', 0) + 1\nfrom toy.ops import *"}
    )
    project.write(
        {"private/acme.py": "import toy\n" + (project.root / "private/acme.py").read_text()}, project.root
    )
    code = (
        "import sys, toy; assert sys.runs == 1 and toy.__spec__.loader is toy.__loader__; print(toy.scale(1))"
    )
    project.python(parent(f"assert work.in_subprocess(code={code!r}) == 3"))


def test_a_pack_that_was_loaded_from_a_file(project):
    project.python("""
        import importlib.util, sys, work
        spec = importlib.util.spec_from_file_location("any_name", "private/acme.py")
        sys.modules["any_name"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        assert work.in_subprocess() == 3
    """)


def test_a_child_that_cannot_load_a_pack_fails_only_on_importing_the_engine(project):
    result = project.python(
        parent(
            "os.remove(acme.__file__)",
            "assert work.in_subprocess(code='print(5)') == 5",
            "assert subprocess.run([sys.executable, '-c', 'import toy']).returncode == 1",
        )
    )
    assert result.stderr.count("Cannot load the pack module acme") == 1


def test_a_child_without_dlpatch_fails_only_on_importing_the_engine(project):
    project.write({"shadow/dlpatch.py": "raise ImportError('not here')"}, project.root)
    result = project.python(
        parent(
            "os.environ['PYTHONPATH'] += os.pathsep + 'shadow'",
            "assert work.in_subprocess(code='print(5)') == 5",
            "assert subprocess.run([sys.executable, '-c', 'import toy']).returncode == 1",
        )
    )
    assert result.stderr.startswith("Traceback") and "patches toy with dlpatch" in result.stderr


@pytest.mark.parametrize("ending", ["", "1 / 0"])
def test_the_users_sitecustomize_still_runs(project, ending):
    project.write({"sitecustomize.py": f"import sys\nsys.mine = getattr(sys, 'mine', 0) + 10\n{ending}"})
    code = "import sys, toy; print(sys.mine + toy.scale(1))"
    project.python(parent(f"assert work.in_subprocess(code={code!r}) == 13"))


def test_a_pack_in_main_warns_and_does_not_break_children(project):
    script = f"import dlpatch, work\npack = dlpatch.Pack('acme', engine='toy')\n{PLUS_ONE}"
    script += "import toy\nassert (toy.scale(1), work.in_subprocess()) == (3, 2)"
    result = project.python(script, DLPATCH_ENABLE="acme.plus_one")
    assert result.stderr.count("declared in __main__, so it will not reach every child") == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("pass", None),
        ("rewrite('site/toy-0.dist-info/METADATA', '1.2.0', '1.3.0')", "has toy 1.3.0 and the driver 1.2.0"),
        ("rewrite(acme.__file__, '+ 1', '+ 100')", "acme.plus_one has other code"),
        ("variables['DLPATCH_DISABLE'] = 'acme'", "acme.plus_one applies only in the driver (switched off"),
        ("variables['DLPATCH_PACKS'] = 'other'", "other.plus_one applies only in the worker"),
    ],
)
def test_a_worker_that_differs_from_the_driver_is_refused(project, change, words):
    project.pack(PLUS_ONE, name="other")
    result = project.python(
        parent(
            "from pathlib import Path",
            "from dlpatch.runtime.activation import runtime",
            "def rewrite(file, old, new): Path(file).write_text(Path(file).read_text().replace(old, new))",
            "variables = runtime.worker_variables()",
            "variables['PYTHONPATH'] = variables['PYTHONPATH'].replace('${PYTHONPATH}', 'site')",
            change,
            "assert work.in_subprocess(env=variables) == 3",
        ),
        code=1 if words else 0,
    )
    assert (words or "") in result.stderr


def test_a_child_may_patch_another_engine_after_its_parent_reverted(project):
    project.write({"second.py": "import toy"})
    project.pack('@pack.add("second:f", reason="r")\ndef f(): return 7', name="other", engine="second")
    code = "import other, second; print(second.f())"
    project.python(
        parent("dlpatch.revert()", "dlpatch.apply('toy')", f"assert work.in_subprocess(code={code!r}) == 7")
    )


def test_a_pack_may_import_another_patched_engine(project):
    project.write({"second.py": ""})
    project.pack("import toy", name="other", engine="second")
    code = "import second, toy; print(toy.scale(1))"
    project.python(parent("import other", f"assert work.in_subprocess(code={code!r}) == 3"))


def test_a_child_fails_on_importing_the_engine_if_it_cannot_read_the_state(project):
    state = '{"engines": ["toy"], "from_another_version": 1}'
    project.python(
        parent(
            f"os.environ['_DLPATCH_CHILD_STATE'] = {state!r}",
            "assert work.in_subprocess(code='print(5)') == 5",
            "child = subprocess.run([sys.executable, '-c', 'import toy'], capture_output=True, text=True)",
            "assert child.returncode == 1 and 'Use one version of dlpatch' in child.stderr",
        )
    )
