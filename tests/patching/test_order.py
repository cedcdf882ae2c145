"""Any order: before, after or during the engine's import."""

import itertools
import sys

import pytest

from tests.support.project import PLUS_ONE

ALL_PATCHED = "assert toy.scale(1) == toy.ops.scale(1) == toy.user.run(1) == 3"


@pytest.mark.parametrize(
    "steps", list(itertools.permutations(["import acme", "import toy", "import toy.user"]))
)
def test_every_order_of_imports(project, steps):
    project.pack(PLUS_ONE)
    project.python("\n".join([*steps, ALL_PATCHED]))


@pytest.mark.parametrize("module", ["toy/__init__.py", "toy/ops.py", "toy/user.py"])
def test_dlpatch_loads_during_the_import(project, module):
    project.pack(PLUS_ONE)
    project.write({module: "import acme\n" + (project.site / module).read_text()})
    project.python(f"import toy.user\n{ALL_PATCHED}\nassert states() == {{'acme.plus_one': 'applied'}}")


def test_an_import_that_another_thread_began(project):
    project.write(
        {
            "gate.py": "import threading\nbegun, go = threading.Event(), threading.Event()",
            "toy/slow.py": "import gate\ngate.begun.set()\ngate.go.wait()\ndef f(): return 1",
        }
    )
    project.pack('@pack.wrap("toy.slow:f", reason="r")\ndef double(original): return 2 * original()')
    project.python("""
        import gate, threading, toy
        thread = threading.Thread(target=__import__, args=["toy.slow"], daemon=True)
        thread.start()
        gate.begun.wait()
        import acme
        assert states() == {"acme.double": "pending"}
        gate.go.set()
        thread.join()
        assert toy.slow.f() == 2
    """)


def test_circular_imports(project):
    project.write(
        {
            "toy/a.py": "def f(): return 1\nimport toy.b\ndef g(): return 10",
            "toy/b.py": "from toy.a import f",
        }
    )
    project.pack("""
        @pack.wrap("toy.a:f", reason="r")
        @pack.wrap("toy.a:g", reason="r")
        def double(original): return 2 * original()
    """)
    project.python("import acme, toy.a\nassert (toy.b.f(), toy.a.g()) == (2, 20)")


@pytest.mark.parametrize("imports", ["acme, toy.user", "toy.user, acme"])
def test_only_aliases_in_the_engine_are_rebound(project, imports):
    project.write({"toy/held.py": "from toy.ops import scale\ndef f(g=scale): return g(1)"})
    project.pack(PLUS_ONE, '@pack.build("toy.ops:LIMIT", reason="r")\ndef limit(original): return 9')
    project.python(f"""
        import {imports}
        import dlpatch
        dlpatch.revert()
        import toy.held
        from toy.ops import scale as outside
        toy.user.REGISTRY["scale"], toy.user.LIMIT = outside, 4
        dlpatch.apply("toy")
        assert (toy.user.rescale(1), toy.ops.LIMIT) == (3, 9)
        assert (outside(1), toy.user.REGISTRY["scale"](1), toy.held.f(), toy.user.LIMIT) == (2, 2, 2, 4)
    """)


def test_a_pack_keeps_its_own_aliases_even_inside_the_engine(project):
    project.write(
        {
            "toy/patches.py": """
                import dlpatch
                from toy.ops import scale as untouched
                pack = dlpatch.Pack("acme", engine="toy")

                @pack.replace("toy.ops:scale", reason="r")
                def scale(x, factor=2):
                    return untouched(x, factor) + 1
            """
        }
    )
    project.python(f"import toy.patches, toy.user\n{ALL_PATCHED}\nassert toy.patches.untouched(1) == 2")


@pytest.mark.parametrize("imports", ["acme, toy.user", "toy.user, acme"])
def test_names_of_one_function_are_one_target(project, imports):
    project.pack(
        PLUS_ONE,
        """
        @pack.wrap("toy.user:rescale", reason="r", order=1)
        def times_ten(original, *args, **kwargs): return 10 * original(*args, **kwargs)
        """,
    )
    project.python(f"import {imports}\nassert toy.scale is toy.user.rescale and toy.scale(1) == 21")


@pytest.mark.parametrize("imports", ["acme, other", "other, acme"])
def test_wrappers_nest_by_order_then_id_around_the_replacement(project, imports):
    def tag(name, order):
        return f'@pack.wrap("toy.late:ping", reason="r", order={order})\ndef {name}(f): return "{name}" + f()'

    project.pack(tag("c", 0), tag("b", 0), tag("e", 1))
    replacement = '@pack.replace("toy.late:ping", reason="r")\ndef new(): return "!"'
    project.pack(tag("d", 0), tag("a", -1), replacement, name="other")
    project.python(f"import toy.late, {imports}\nassert toy.late.ping() == 'abcde!'")


def test_a_target_elsewhere_waits_for_the_engine(project):
    project.write(
        {
            "library.py": "def f(): return 1",
            "bystander.py": "from library import f",
            "toy/__init__.py": "from library import f\nAT_IMPORT = f()",
        }
    )
    project.pack('@pack.wrap("library:f", reason="r")\ndef double(original): return 2 * original()')
    project.python("""
        import library, bystander, acme, dlpatch
        dlpatch.apply("toy")
        assert library.f() == 1 and states() == {"acme.double": "pending"}
        import toy
        assert (toy.AT_IMPORT, library.f(), bystander.f()) == (2, 2, 1)
        dlpatch.revert("toy")
        assert toy.f is library.f is bystander.f
    """)


def test_two_engines_share_a_target_elsewhere(project):
    project.write({"library.py": "def f(): return ''", "second.py": ""})
    project.pack('@pack.wrap("library:f", reason="r")\ndef a(original): return "a" + original()')
    wrapper = '@pack.wrap("library:f", reason="r")\ndef b(original): return "b" + original()'
    project.pack(wrapper, name="other", engine="second")
    project.python("""
        import acme, other, library, second, toy, dlpatch
        assert library.f() == "ab"
        dlpatch.revert("toy")
        assert library.f() == "b"
    """)


def test_a_namespace_package_as_the_engine(project):
    project.write({"spaced/part.py": "def f(): return 1"})
    project.pack('@pack.replace("spaced.part:f", reason="r")\ndef f(): return 2', engine="spaced")
    project.python("import acme, spaced.part\nassert spaced.part.f() == 2 and list(spaced.__path__)")


def test_a_builder_may_import_other_targets(project):
    project.pack("""
        @pack.build("toy.late:ping", reason="r")
        def ping(original):
            import toy.late, toy.user
            assert toy.late.ping is original
            return lambda: toy.user.run(1)

        @pack.wrap("toy.user:run", reason="r")
        def run(original, x): return -original(x)
    """)
    project.python("import acme, toy.late\nassert toy.late.ping() == -2")


def test_a_finder_that_is_put_first_does_not_hide_modules(project):
    project.pack('@pack.replace("toy.late:ping", reason="r")\ndef pong(): return "pong"')
    project.python("""
        import acme, wrapt
        wrapt.register_post_import_hook(lambda module: None, "toy.late")
        import toy.late
        assert toy.late.ping() == "pong"
    """)


def test_a_target_that_runs_as_main_warns(project):
    project.pack('@pack.replace("toy.late:ping", reason="r")\ndef pong(): return "pong"')
    result = project.dlpatch("run", "--", sys.executable, "-m", "toy.late", DLPATCH_PACKS="acme")
    assert "acme.pong does not reach the copy of toy.late" in result.stderr
