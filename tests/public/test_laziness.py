"""Cheap and lazy: what importing and installing dlpatch do not do."""

from tests.support.project import PLUS_ONE


def test_import_loads_nothing_heavy(project):
    project.python(
        """
        import sys, dlpatch
        heavy = ("torch", "wrapt", "packaging", "importlib.metadata", "dlpatch.engines", "dlpatch.kernels",
                 "dlpatch.vendors", "dlpatch.drift", "dlpatch.index", "lmdeploy", "vllm", "sglang",
                 "dataclasses", "inspect")
        assert [name for name in sys.modules if name.startswith(heavy)] == []
        assert dlpatch.__all__ == ["DlpatchError", "Pack", "Report", "apply", "revert", "status"]
        from dlpatch import *
        assert (Pack.__name__, Report.__name__) == ("Pack", "Report")
        assert set(dlpatch.__all__) <= set(dir(dlpatch)) and not hasattr(dlpatch, "Pakc")
        """,
        DLPATCH_VENDOR=None,
    )


def test_installing_changes_nothing_for_a_process_that_does_not_ask(project):
    project.pack(PLUS_ONE)
    project.distribution("acme", "1", entry_points="[dlpatch.packs]\nacme = acme:pack\n")
    project.python("""
        import sys, toy, _dlpatch_entry, _dlpatch_entry.pytest_plugin
        assert "dlpatch" not in sys.modules and toy.scale(1) == 2
        import dlpatch
        assert toy.scale(1) == 3
    """)


def test_apply_and_status_import_no_target_and_no_torch(project):
    project.write({"toy/space/inner/deep.py": "def f(): ...\n"})
    project.pack(PLUS_ONE, '@pack.wrap("toy.space.inner.deep:f", reason="r")\ndef deep(original): return 7')
    project.python(
        """
        import sys, acme, dlpatch
        assert {patch.state for patch in dlpatch.apply(engine="toy").patches} == {"pending"}
        assert records()["acme.deep"].detail == "toy is not imported yet"
        assert [name for name in sys.modules if name.startswith(("toy", "torch"))] == []
        import toy.space.inner.deep
        assert toy.space.inner.deep.f() == 7
    """,
        DLPATCH_VENDOR=None,
    )


def test_looking_for_an_engine_activates_nothing(project):
    project.pack('@pack.wrap("toy.absent:f", reason="r")\ndef broken(original): ...')
    project.python("""
        import importlib.util, acme
        spec = importlib.util.find_spec("toy")
        assert spec.origin.endswith("__init__.py") and spec.loader.is_package("toy")
    """)


def test_the_hook_leaves_no_trace_on_modules(project):
    project.pack(PLUS_ONE)
    project.python("""
        import acme, toy, importlib.machinery as machinery, importlib.resources, inspect
        assert type(toy.__loader__) is type(toy.ops.__spec__.loader) is machinery.SourceFileLoader
        assert type(toy.__spec__) is machinery.ModuleSpec
        assert importlib.resources.files("toy").joinpath("ops.py").is_file()
        assert "x * factor" in inspect.getsource(toy.scale)
    """)
