"""A patch that cannot apply is an error, and nothing of a failed `apply` stays."""

import pytest

from tests.support.project import PLUS_ONE

BROKEN = {
    "module": ('@pack.wrap("toy.absent:f", reason="r")\ndef bad(original): ...', "no module toy.absent"),
    "attribute": ('@pack.wrap("toy.ops:scal", reason="r")\ndef bad(original): ...', "did you mean scale"),
    "holder": ('@pack.wrap("toy.ops:Lair.forward", reason="r")\ndef bad(f): ...', "no attribute Lair"),
    "narrow": ('@pack.wrap("toy.ops:scale", reason="r")\ndef bad(original, x): ...', "(x, factor=2)"),
    "renamed": ('@pack.replace("toy.ops:scale", reason="r")\ndef bad(y, factor=2): ...', "(x=...)"),
    "no original": ('@pack.wrap("toy.late:ping", reason="r")\ndef bad(): ...', "`original` first"),
    "async": ('@pack.wrap("toy.late:ping", reason="r")\nasync def bad(original): ...', "an async function"),
    "exists": ('@pack.add("toy.ops:LIMIT", reason="r")\ndef bad(): ...', "already exists"),
    "constant": ('@pack.wrap("toy.ops:LIMIT", reason="r")\ndef bad(original): ...', "pack.build"),
    "class": ('@pack.wrap("toy.ops:Layer", reason="r")\ndef bad(original): ...', "Layer.__init__"),
    "builder": ('@pack.build("toy.ops:Layer", reason="r")\ndef bad(original): 1 / 0', "ZeroDivisionError"),
    "no value": ('@pack.build("toy.ops:Layer", reason="r")\ndef bad(original): ...', "returned None"),
    "setup": ('@pack.setup("thing", reason="r")\ndef bad(): 1 / 0', "ZeroDivisionError"),
    "immutable": ('@pack.wrap("builtins:int.bit_length", reason="r")\ndef bad(f, x): ...', "cannot be set"),
    "conflict": (
        '@pack.replace("toy:scale", reason="r")\ndef second(x, factor=2): ...\n'
        '@pack.replace("toy.ops:scale", reason="r")\ndef bad(x, factor=2): ...',
        "acme.second",
    ),
}
LATE_MISMATCH = '@pack.wrap("toy.late:ping", reason="r")\ndef bad(original, extra): ...'


@pytest.mark.parametrize("fault", BROKEN)
def test_apply_names_the_fault_and_leaves_nothing(project, fault):
    declaration, words = BROKEN[fault]
    project.pack(PLUS_ONE, declaration)
    project.python(f"""
        import os, sys, toy.user, toy.late, dlpatch
        dlpatch.revert()
        import acme
        def snapshot():
            return [dict(vars(module)) for module in (toy, toy.ops, toy.user, toy.late)], dict(os.environ)
        before, finders = snapshot(), list(sys.meta_path)
        with refused("acme.bad", {words!r}, "Cannot apply", "DLPATCH_DISABLE=acme."):
            dlpatch.apply(engine="toy")
        assert snapshot() == before and sys.meta_path == finders
        assert states()["acme.bad"] == "failed" and states()["acme.plus_one"] != "applied"
    """)


def test_a_failed_apply_keeps_what_was_there_before(project):
    project.pack(PLUS_ONE)
    project.pack(
        '@pack.wrap("toy:scale", reason="r")\ndef good(f, *a, **k): ...', LATE_MISMATCH, name="other"
    )
    result = project.python("""
        import acme, toy.late, dlpatch
        before = toy.scale
        import other
        with refused("other.bad"):
            dlpatch.apply("toy")
        import toy.user
        assert toy.scale is toy.user.rescale is before
    """)
    assert "error: The patches declared after toy was imported are not applied" in result.stderr


def test_a_late_pack_that_is_broken_fails_the_next_import(project):
    project.pack(LATE_MISMATCH)
    project.python("""
        import toy.late, acme
        with refused("acme.bad"):
            import toy.user
    """)


def test_a_later_failure_fails_the_import_each_time(project):
    project.pack(PLUS_ONE, LATE_MISMATCH)
    project.python("""
        import sys, acme, dlpatch, toy
        dlpatch.apply("toy")
        for attempt in range(3):
            with refused("acme.bad", "toy.late:ping"):
                import toy.late
            assert "toy.late" not in sys.modules and not hasattr(toy, "late")
            assert states() == {"acme.plus_one": "applied", "acme.bad": "failed"}
        assert "(original, extra)" in records()["acme.bad"].detail
        import toy.user
        assert toy.user.run(1) == 3
        dlpatch.revert()
        import toy.late
    """)


def test_a_failure_ends_an_import_that_began_before_dlpatch(project):
    project.write({"toy/late.py": "import acme\ndef ping(): ..."})
    project.pack(LATE_MISMATCH)
    project.python("""
        for attempt in range(2):
            with refused("acme.bad"):
                import toy.late
        assert states() == {"acme.bad": "failed"}
    """)


def test_an_engine_cannot_swallow_a_failure(project):
    project.write({"toy/plugins.py": "try:\n    import toy.late\nexcept Exception:\n    pass"})
    project.pack(LATE_MISMATCH)
    project.python("""
        import acme
        with refused("acme.bad"):
            import toy.plugins
    """)


def test_a_missing_module_fails_the_import_of_the_engine(project):
    project.pack(BROKEN["module"][0])
    project.python("""
        import acme
        assert states() == {"acme.bad": "failed"}
        for attempt in range(2):
            with refused("acme.bad", "toy.absent"):
                import toy
    """)


def test_an_error_of_the_engine_itself_passes_through(project):
    project.write({"toy/late.py": "import os\nassert 'READY' in os.environ\ndef ping(): ..."})
    project.pack('@pack.replace("toy.late:ping", reason="r")\ndef pong(): return "pong"')
    project.python("""
        import contextlib, os, acme
        with contextlib.suppress(AssertionError):
            import toy.late
        assert states() == {"acme.pong": "pending"}
        os.environ["READY"] = "1"
        import toy.late
        assert toy.late.ping() == "pong"
    """)


def test_status_shows_a_patch_that_was_overwritten(project):
    project.pack(PLUS_ONE)
    project.python("""
        import acme, toy
        toy.ops.scale = print
        assert "other code" in records()["acme.plus_one"].detail
    """)


def test_unknown_and_missing_engines(project):
    project.pack(PLUS_ONE)
    project.pack(name="other", engine="absent")
    project.python("""
        import acme, other, dlpatch
        for call in (dlpatch.apply, dlpatch.revert):
            with refused("'tyo'", "did you mean toy", "lmdeploy"):
                call(engine="tyo")
        with refused("absent is not installed"):
            dlpatch.apply(engine="absent")
    """)
