"""Model overrides and setups."""

import pytest

REGISTRY = """
@pack.model_registry("toy.models:MODELS")
def register(models, architecture, implementation):
    before = dict(models)
    models[architecture] = implementation
    return lambda: (models.clear(), models.update(before))
"""
MODELS = """
pack.model("Llama", "acme_models:Llama", reason="r")
pack.model("Pangu", "acme_models:Pangu", reason="r", enabled=False)
pack.model("Old", "acme_models:Old", reason="r", versions="<1")
"""


@pytest.fixture
def project(project):
    project.write({"toy/models.py": "MODELS = {'Llama': 'toy:Llama'}", "acme_models.py": "1 / 0"})
    return project


@pytest.mark.parametrize("imports", ["acme, toy.models", "toy.models, acme"])
def test_models_are_selected_registered_lazily_shown_and_undone(project, imports):
    project.pack(REGISTRY, MODELS)
    script = f"""
        import {imports}
        import dlpatch, importlib, subprocess, sys
        expected = {{"Llama": "acme_models:Llama", "Pangu": "acme_models:Pangu"}}
        assert toy.models.MODELS == expected == importlib.reload(toy.models).MODELS
        assert states() == {{"acme.Llama": "applied", "acme.Pangu": "applied", "acme.Old": "skipped"}}
        assert records()["acme.Llama"].target == "Llama -> acme_models:Llama"
        code = f"import toy.models; assert toy.models.MODELS == {{expected}}"
        subprocess.run([sys.executable, "-c", code], check=True)
        dlpatch.revert()
        assert toy.models.MODELS == {{"Llama": "toy:Llama"}}
    """
    project.python(script, DLPATCH_ENABLE="acme.pangu")


@pytest.mark.parametrize(
    ("declarations", "words"),
    [
        ([REGISTRY, 'pack.model("Llama", "acme_models:Two", reason="r", name="two")'], "conflict"),
        ([REGISTRY, 'pack.model("New", "absent:New", reason="r")'], "no module absent"),
        ([], "no model registry"),
    ],
)
def test_a_model_that_cannot_be_registered_is_an_error(project, declarations, words):
    project.pack(MODELS, *declarations)
    project.python(f"import acme, dlpatch\nwith refused({words!r}):\n    dlpatch.apply('toy')")


def test_a_setup_runs_once_before_the_engine_and_is_undone(project):
    project.write({"toy/__init__.py": "import acme\nSAW = list(acme.LOG)"})
    project.pack("""
        LOG = []

        @pack.setup("something", reason="r")
        def prepare():
            LOG.append("done")
            return lambda: LOG.append("undone")
    """)
    project.python("""
        import acme, dlpatch
        dlpatch.apply("toy")
        assert acme.LOG == [] and states() == {"acme.prepare": "pending"}
        import toy
        dlpatch.apply("toy")
        assert toy.SAW == acme.LOG == ["done"] and states() == {"acme.prepare": "applied"}
        dlpatch.revert()
        assert acme.LOG == ["done", "undone"]
    """)
