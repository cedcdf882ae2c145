"""A declaration that is wrong is an error, and leaves nothing behind."""

from tests.support.project import PLUS_ONE


def test_malformed_declarations(project):
    project.pack(PLUS_ONE)
    project.python("""
        import acme, dlpatch
        def f(original): ...
        for target in ("toy.ops.scale", "toy:", ":f", "toy:a b", None):
            with refused("module:attribute.path"):
                acme.pack.wrap(target, reason="r")(f)
        for words, options in {
            "reason": dict(reason=" "),
            "did you mean versions": dict(reason="r", version="<2"),
            "not a version range": dict(reason="r", versions="1.2"),
            "'<='": dict(reason="r", versions="<=1.2"),
            "'>'": dict(reason="r", requires={"torch": ">2"}),
            "names no vendor": dict(reason="r", vendors=[]),
            "not a number": dict(reason="r", order="first"),
            "is taken": dict(reason="r", name="plus_one"),
        }.items():
            with refused("acme.", "toy.late:ping", words):
                acme.pack.wrap("toy.late:ping", **options)(f)
        with refused("__main__ declares the pack acme, which acme has declared"):
            dlpatch.Pack("acme", engine="toy")
        with refused("not a pack name"):
            dlpatch.Pack("a.b", engine="toy")
        assert states() == {"acme.plus_one": "pending"}
    """)


def test_half_a_pack_is_not_applied(project):
    project.pack(PLUS_ONE, "import absent")
    project.python("""
        import contextlib
        with contextlib.suppress(ImportError):
            import acme
        import toy
        assert toy.scale(1) == 2 and states() == {}
    """)
