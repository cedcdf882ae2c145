"""An engine reaches each state by real imports and calls, and behaves there as the state says."""

from tests.support.project import PLUS_ONE

STATE = """
def state():
    from dlpatch.runtime.activation import runtime
    return runtime.engine("toy").state.name
"""
BROKEN = '@pack.wrap("toy.late:ping", reason="r")\ndef bad(original, extra): ...'


def test_from_armed_to_reverted_and_back(project):
    project.write({"states.py": STATE})
    project.pack(PLUS_ONE)
    project.python("""
        from states import state
        import acme, dlpatch
        assert state() == "ARMED"
        dlpatch.apply("toy")
        assert state() == "SELECTED"
        import toy
        assert (state(), toy.scale(1)) == ("ACTIVE", 3)
        dlpatch.revert()
        assert (state(), toy.scale(1)) == ("REVERTED", 2)
        dlpatch.apply("toy")
        assert (state(), toy.scale(1)) == ("ACTIVE", 3)
    """)


def test_a_broken_late_pack_stops_imports_until_apply_has_told_the_caller(project):
    project.write({"states.py": STATE})
    project.pack(PLUS_ONE)
    project.pack(BROKEN, name="other")
    project.python("""
        from states import state
        import os, acme, toy.late, other, dlpatch
        assert (state(), toy.scale(1)) == ("STALE", 3)
        with refused("other.bad"):
            import toy.user
        with refused("other.bad"):
            dlpatch.apply("toy")
        import toy.user
        assert (state(), toy.user.run(1)) == ("APPLY_FAILED", 3)
        os.environ["DLPATCH_DISABLE"] = "other"
        dlpatch.apply("toy")
        assert state() == "ACTIVE" and not dlpatch.status().errors
    """)


def test_a_failed_built_in_patch_stops_every_import_of_the_engine(project):
    project.write({"states.py": STATE})
    project.pack(BROKEN)
    project.python("""
        from states import state
        import acme, dlpatch, toy
        acme.pack.module = "dlpatch.as_if_built_in"
        with refused("acme.bad"):
            import toy.late
        assert state() == "FAILED"
        with refused("acme.bad"):
            import toy.user
        dlpatch.revert()
        import toy.late, toy.user
    """)


def test_going_on_without_the_lock_is_logged(project):
    project.pack(PLUS_ONE)
    result = project.python("""
        import threading, acme, dlpatch, toy
        from dlpatch.runtime import activation
        activation._LOCK_TIMEOUT_SECONDS = 0.01
        thread = threading.Thread(target=dlpatch.revert, args=["toy"], name="second")
        with activation.runtime.selecting():
            thread.start()
            thread.join()
        assert toy.scale(1) == 2
    """)
    assert "warning: The thread second waited 0.01 s" in result.stderr
