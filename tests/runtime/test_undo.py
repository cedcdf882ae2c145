"""Each patch is applied exactly once, and `revert` undoes it."""

import pytest

from tests.support.project import PLUS_ONE

EVERY_KIND = (
    PLUS_ONE,
    """
    @pack.replace("toy.late:ping", reason="r")
    def pong(): return "pong"

    @pack.build("toy.ops:LIMIT", reason="r")
    def limit(original): return original + 1

    @pack.add("toy.ops:extra", reason="r")
    def extra(): return "extra"

    @pack.wrap("toy.ops:extra", reason="r")
    def louder(original): return original().upper()

    @pack.wrap("toy.ops:Layer.forward", reason="r")
    def forward(original, self, x): return original(self, x) + 1
    """,
)


@pytest.mark.parametrize(("path", "engine"), [(None, ""), ("", ""), ("/nowhere", "'toy'")])
def test_revert_restores_objects_hooks_and_environment(project, path, engine):
    project.pack(*EVERY_KIND)
    project.python(
        f"""
        import os, sys, toy, multiprocessing.spawn as spawn
        os.environ.pop("PYTHONPATH")
        os.environ.update({{}} if {path!r} is None else {{"PYTHONPATH": {path!r}}})
        def snapshot():
            namespaces = [dict(vars(holder)) for holder in (toy.ops, toy.ops.Layer, spawn)]
            return namespaces, dict(os.environ), list(sys.meta_path)
        before = snapshot()
        import acme, dlpatch, toy.user
        dlpatch.apply("toy", vendor="cpu")
        assert toy.ops.extra() == "EXTRA" and snapshot() != before
        dlpatch.revert({engine})
        dlpatch.revert({engine})
        assert snapshot() == before
        assert toy.user.rescale is toy.scale is before[0][0]["scale"]
        import toy.late
        assert toy.late.ping() == "ping" and set(states().values()) == {{"skipped"}}
        """
    )


def test_reloading_a_pack_replaces_it(project):
    project.pack(PLUS_ONE)
    project.python(
        """
        import importlib, pathlib, acme, toy
        file = pathlib.Path(acme.__file__)
        file.write_text(file.read_text().replace("+ 1", "+ 100").replace("plus_one", "plus_more"))
        importlib.reload(acme)
        assert toy.scale(1) == 102 and states() == {"acme.plus_more": "applied"}
        """,
        PYTHONDONTWRITEBYTECODE="1",
    )


WALK = """
    import importlib, os, random, sys, traceback
    # Loaded once for all walks. dlpatch itself must be fresh in each.
    import dataclasses, importlib.metadata, json, logging, packaging.specifiers, packaging.utils, wrapt

    MODULES = ["toy", "toy.ops", "toy.user", "toy.late"]

    def check(on, unpatched):
        modules = sys.modules
        if "toy" in modules:
            toy = modules["toy"]
            assert (toy.ops.scale(1), toy.scale(1)) == (2 + on, 2 + (on and "toy" not in unpatched))
            assert (toy.ops.LIMIT, toy.ops.Layer().forward(0)) == (4 + on, on)
            assert toy.ops.extra() == "EXTRA" if on else not hasattr(toy.ops, "extra")
            assert hasattr(toy.ops.scale, "__wrapped__") == on
        if "toy.user" in modules:
            user, reached = modules["toy.user"], on and "toy.user" not in unpatched
            assert (user.run(1), user.Layer().forward(0)) == (2 + reached, reached)
        if "toy.late" in modules:
            assert modules["toy.late"].ping() == ("pong" if on else "ping")

    def walk(rng, steps):
        armed, declared = True, False
        # After a reload, other modules hold the old objects. Those keep their patches, and get no new ones.
        outdated, unpatched = set(), set()
        for _ in range(20):
            step = rng.choice(["import", "import", "reload", "reload", "pack", "apply", "revert", "status"])
            name = rng.choice(MODULES)
            steps.append((step, name))
            if step == "import":
                importlib.import_module(name)
            elif step == "reload" and name in sys.modules:
                importlib.reload(sys.modules[name])
                holders = {"toy", "toy.user"} & sys.modules.keys()
                outdated = holders if name == "toy.ops" else outdated - {name}
            elif step == "pack":
                importlib.reload(sys.modules["acme"]) if declared else importlib.import_module("acme")
                declared = True
            elif step == "apply" and declared:
                sys.modules["dlpatch"].apply("toy")
                armed = True
            elif step == "revert" and declared:
                sys.modules["dlpatch"].revert(*rng.choice([(), ("toy",)]))
                armed = False
            elif step == "status" and declared:
                state = ("applied" if "toy.late" in sys.modules else "pending") if armed else "skipped"
                assert states()["acme.pong"] == state
            on = armed and declared
            unpatched = unpatched & outdated if on and step != "pack" else set(outdated)
            check(on, unpatched)

    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        if os.fork() == 0:
            steps = []
            try:
                walk(random.Random(seed), steps)
            except BaseException:
                traceback.print_exc()
                print("seed", seed, steps, file=sys.stderr, flush=True)
                os._exit(1)
            os._exit(0)
        assert os.wait()[1] == 0
"""


@pytest.mark.parametrize(
    "seeds",
    [
        (0, 10),
        pytest.param((10, 40), marks=pytest.mark.slow),
        pytest.param((40, 600), marks=pytest.mark.long),
    ],
    ids=str,
)
def test_seeded_walks_over_import_apply_reload_and_revert(project, seeds):
    project.pack(*EVERY_KIND)
    project.python(WALK, *seeds)
