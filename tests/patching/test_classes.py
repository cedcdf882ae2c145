"""Targets that are classes, or inherited from one."""

import pytest

SUBCLASS = """
@pack.build("toy.ops:Layer", reason="r")
def layer(original):
    class Doubling(original):
        def forward(self, x):
            return 2 * super().forward(x)
    return Doubling
"""


def test_a_built_class_has_the_name_aliases_and_pickles(project):
    project.pack(SUBCLASS)
    project.python("""
        import pickle, toy.user
        original = toy.ops.Layer
        import acme, dlpatch
        assert toy.user.Layer is toy.ops.Layer is not original and toy.ops.Layer.__name__ == "Layer"
        assert pickle.loads(pickle.dumps(toy.user.Layer())).forward(3) == 6
        dlpatch.revert()
        assert toy.user.Layer is original
        dlpatch.apply("toy")
        assert toy.user.Layer().forward(3) == 6
    """)


@pytest.mark.parametrize("imports", ["acme, other, toy", "toy, other, acme", "toy, acme, other"])
def test_a_method_of_a_replaced_class_is_wrapped_once(project, imports):
    project.pack(SUBCLASS)
    wrapper = '@pack.wrap("toy.ops:Layer.forward", reason="r")\ndef more(f, self, x): return f(self, x) + 1'
    project.pack(wrapper, name="other")
    project.python(f"import {imports}\nassert toy.ops.Layer().forward(3) == 7")


def test_replacing_a_subclassed_class_is_an_error(project):
    project.write({"toy/child.py": "from toy.ops import Layer\nclass Child(Layer): ..."})
    project.pack(SUBCLASS)
    project.python("""
        import toy.child, acme, dlpatch
        with refused("acme.layer", "toy.child:Child", "subclassed"):
            dlpatch.apply("toy")
        assert toy.ops.Layer().forward(3) == 3
    """)
    project.python("""
        import acme, toy.child, dlpatch
        assert toy.child.Child().forward(3) == 6
        dlpatch.revert()
        dlpatch.apply("toy")
        assert issubclass(toy.child.Child, toy.ops.Layer) and toy.ops.Layer().forward(3) == 6
    """)


def test_pointing_to_another_class_of_the_engine_leaves_that_class_alone(project):
    project.write({"toy/fast.py": "class Fast: ..."})
    project.pack("""
        @pack.build("toy.ops:Layer", reason="r")
        def layer(original):
            from toy.fast import Fast
            return Fast
    """)
    project.python("""
        import acme, toy.user, dlpatch
        assert toy.user.Layer is toy.fast.Fast
        dlpatch.revert()
        assert (toy.user.Layer.__name__, toy.fast.Fast.__name__) == ("Layer", "Fast")
    """)


@pytest.mark.parametrize("base_is_patched", [False, True])
def test_an_inherited_target_is_patched_on_the_named_class_only(project, base_is_patched):
    project.write(
        {
            "toy/classes.py": """
                class Base:
                    def name(self): return "base"
                    @classmethod
                    def kind(cls): return cls.__name__
                    @staticmethod
                    def one(): return "one"
                    @property
                    def size(self): return "size"
                class Child(Base): ...
                class Sibling(Base): ...
                class Mixin(Base):
                    def name(self): return "mixin"
                class Both(Child, Mixin): ...
            """
        }
    )
    project.pack(f"""
        for member in ("name", "kind", "one", "size"):
            @pack.wrap(f"toy.classes:Child.{{member}}", reason="r", name=member)
            def shout(original, *args): return original(*args).upper()

        @pack.wrap("toy.classes:Base.name", reason="r", enabled={base_is_patched})
        def z_base(original, self): return original(self) + "s"
    """)
    project.python(f"""
        import acme, dlpatch, pickle
        from toy.classes import *
        base = {"bases" if base_is_patched else "base"!r}
        assert (Child().name(), Sibling().name(), Both().name()) == (base.upper(), base, "MIXIN")
        assert (Both.kind(), Child().one(), Child().size) == ("BOTH", "ONE", "SIZE")
        assert (Sibling.kind(), Sibling.one(), Sibling().size) == ("Sibling", "one", "size")
        assert pickle.loads(pickle.dumps(Child.name)) is Child.name
        dlpatch.revert()
        assert not {{"name", "kind", "one", "size"}} & vars(Child).keys()
    """)
