"""Engines that are not just plain files of plain functions."""

import shutil

import pytest

from tests.support.project import PLUS_ONE

DOUBLE = "def double(original, *args, **kwargs): return 2 * original(*args, **kwargs)"


def test_a_zipped_engine(project):
    project.pack(PLUS_ONE)
    shutil.make_archive(project.root / "toy", "zip", project.site, "toy")
    shutil.rmtree(project.site / "toy")
    project.python(
        "import sys\nsys.path.append('toy.zip')\nimport acme, toy.user\nassert toy.user.run(1) == 3"
    )


def test_a_name_that_a_module_makes_on_demand(project):
    lazy = """
        def __getattr__(name):
            if name != "run":
                raise AttributeError(name)
            from toy.user import run
            return run
    """
    project.write({"toy/lazy.py": lazy})
    project.pack(f'@pack.wrap("toy.lazy:run", reason="r")\n{DOUBLE}')
    project.python("""
        import acme, dlpatch, toy.lazy
        assert toy.lazy.run(1) == toy.user.run(1) == 4
        dlpatch.revert()
        assert toy.lazy.run(1) == toy.user.run(1) == 2 and "run" not in vars(toy.lazy)
    """)


def test_a_module_that_replaces_itself(project):
    swap = "import sys, types\nsys.modules[__name__] = types.SimpleNamespace(f=lambda: 1)"
    project.write({"toy/swap.py": swap})
    project.pack(f'@pack.wrap("toy.swap:f", reason="r")\n{DOUBLE}')
    project.python("import acme, toy.swap\nassert toy.swap.f() == 2")


def test_an_extension_module_as_a_target(project):
    project.pack(f'@pack.wrap("cmath:sqrt", reason="r")\n{DOUBLE}')
    project.python("import acme, toy, cmath, pickle\nassert pickle.loads(pickle.dumps(cmath.sqrt))(4) == 4")


def test_special_methods_and_opaque_decorators(project):
    source = """
        import dataclasses

        def opaque(function):
            return lambda *args, **kwargs: function(*args, **kwargs)

        @dataclasses.dataclass(slots=True)
        class Config:
            size: int = 1
            def __call__(self): return self.size
            @opaque
            def hidden(self): return self.size
    """
    project.write({"toy/config.py": source})
    project.pack("""
        @pack.wrap("toy.config:Config.__call__", reason="r")
        @pack.wrap("toy.config:Config.hidden", reason="r")
        def double(original, self, *args, **kwargs): return 2 * original(self, *args, **kwargs)

        @pack.wrap("toy.config:Config.__init__", reason="r")
        def bigger(original, self, size=5): original(self, size)
    """)
    project.python("import acme\nfrom toy.config import Config\nassert Config()() == Config().hidden() == 10")


def test_an_engine_that_is_dropped_and_imported_again(project):
    project.pack(PLUS_ONE)
    project.python("""
        import sys, acme, dlpatch, toy as first
        del sys.modules["toy"], sys.modules["toy.ops"]
        import toy
        assert toy is not first and toy.scale(1) == 3
        dlpatch.revert()
        assert toy.scale(1) == first.ops.scale(1) == 2
    """)


@pytest.mark.parametrize("first", ["acme", "acme, toy"])
def test_threads_that_import_targets_at_once(project, first):
    project.write({f"toy/m{index}.py": "from toy.ops import scale\ndef f(): return 1" for index in range(8)})
    project.pack(PLUS_ONE, *(f'@pack.wrap("toy.m{index}:f", reason="r")' for index in range(8)), DOUBLE)
    project.python(f"""
        import importlib, sys, {first}
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)

        def use(index):
            module = importlib.import_module(f"toy.m{{index % 8}}")
            return module.f(), module.scale(1)

        with ThreadPoolExecutor(16) as pool:
            assert set(pool.map(use, range(16))) == {{(2, 3)}}
    """)
