"""Versions, vendors, `requires` and the variables select patches."""

import json

import pytest

from tests.support.project import PLUS_ONE

OPTIONAL = """
@pack.wrap("toy.late:ping", reason="r", enabled=False)
def Optional(original): return "optional"
"""


def gated(**gates):
    lines = (
        f'@pack.add("toy:{name}", reason="r", {gate})\ndef {name}(): ...' for name, gate in gates.items()
    )
    return "\n".join(lines)


def test_the_matrix_selects_and_says_why(project):
    project.distribution("some_library", "2.8.0+cpu")
    project.pack(
        gated(
            new='versions=">=1.2"',
            old='versions="<1.2"',
            here='vendors=["CPU"]',
            there='vendors=["cuda"]',
            met='requires={"some-library": "<2.9"}',
            unmet='requires={"some_library": ">=2.9"}',
            absent='requires={"no_library": ">=0"}',
            asked="enabled=lambda: False",
        )
    )
    project.python("""
        import acme, toy
        applied = {name for name, state in states().items() if state == "applied"}
        assert applied == {"acme.new", "acme.here", "acme.met"}
        details = {name: record.detail for name, record in records().items()}
        assert details["acme.old"] == "for toy <1.2, not 1.2.0"
        assert details["acme.there"] == "for the vendor cuda, not cpu"
        assert details["acme.unmet"] == "requires some_library >=2.9, but it is 2.8.0+cpu"
        assert "not installed" in details["acme.absent"]
    """)


def test_a_patch_may_ask_for_a_capability(project):
    project.pack(gated(stand_in='requires={"has_triton": "no"}', late='requires={"has_streams": " Yes"}'))
    project.python("""
        import acme, toy
        assert states() == {"acme.stand_in": "applied", "acme.late": "skipped"}
        assert records()["acme.late"].detail == "requires has_streams  Yes, but it is no"
    """)


@pytest.mark.parametrize("requires", [{"has_tritn": "no"}, {"has_triton": ">=3"}])
def test_a_misspelt_capability_is_an_error(project, requires):
    project.pack(gated(stand_in=f"requires={requires}"))
    assert "A capability is one of has_triton, " in project.python("import acme, toy", code=1).stderr


def test_a_skipped_patch_needs_no_target(project):
    project.pack('@pack.wrap("toy.gone:f", reason="r", versions="<1")\ndef old(original): ...')
    project.python("import acme, toy\nassert states() == {'acme.old': 'skipped'}")


def test_the_distribution_may_have_another_name(project):
    project.write({"forked.py": ""})
    project.distribution("forked_cpu", "3.0", top_level="forked\n")
    project.pack('@pack.add("forked:f", reason="r", versions="==3")\ndef f(): ...', engine="forked")
    project.python("import acme, forked\nforked.f()")


def test_a_build_without_a_version_needs_one_declared(project):
    project.write({"bare.py": ""})
    project.pack('@pack.add("bare:f", reason="r", versions=">=2")\ndef f(): ...', engine="bare")
    project.python("import acme\nwith refused('acme.f', 'DLPATCH_VERSIONS=bare='):\n    import bare")
    project.python("import acme, bare\nbare.f()", DLPATCH_VERSIONS=" other=1 , BARE = 2.0 ")


def test_enable_and_disable(project):
    project.pack(PLUS_ONE, OPTIONAL)
    project.python("""
        import os, acme, dlpatch, toy.late
        for enable, disable, expected in [
            ("", " ", (3, "ping")),
            (" ACME.optional ,", "", (3, "optional")),
            ("", "acme.plus_*", (2, "ping")),
            ("acme.*", "acme.optional", (3, "ping")),
            ("acme", "*.plus_one, vllm.*", (2, "optional")),
        ]:
            os.environ.update(DLPATCH_ENABLE=enable, DLPATCH_DISABLE=disable)
            dlpatch.apply("toy")
            assert (toy.scale(1), toy.late.ping()) == expected, (enable, disable)
    """)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("DLPATCH_DISABLE", "acme.plus_on", "did you mean acme.plus_one?"),
        ("DLPATCH_ENABLE", "plus_one", "did you mean acme.plus_one?"),
        ("DLPATCH_ENABLE", "zzz.*", "the packs are acme"),
        ("DLPATCH_VERSIONS", "toy=new", "NAME=VERSION"),
        ("DLPATCH_FORCE", "perhaps", "1 or 0"),
        ("DLPATCH_VENDOR", "cppu", "did you mean cpu?"),
    ],
)
def test_a_bad_value_is_an_error_at_apply_and_at_import(project, variable, value, words):
    project.pack(PLUS_ONE)
    script = f"""
        import acme, dlpatch
        with refused({words!r}):
            dlpatch.apply("toy")
        with refused({words!r}):
            import toy
        assert any({words!r} in error for error in dlpatch.status().errors)
    """
    project.python(script, **{variable: value})


def test_packs_from_the_variable(project):
    project.pack(PLUS_ONE, name="Acme")
    project.python("import dlpatch, toy\nassert toy.scale(1) == 3", DLPATCH_PACKS=" ACME, ")
    project.python("import toy, dlpatch\nassert toy.scale(1) == 3", DLPATCH_PACKS="Acme")
    result = project.python("import dlpatch", code=1, DLPATCH_PACKS="absent")
    assert "Cannot load the pack module absent, which DLPATCH_PACKS names" in result.stderr


def test_log_levels(project):
    project.pack(PLUS_ONE, OPTIONAL)
    assert project.python("import acme, toy").stderr == ""
    assert "acme.Optional is skipped" in project.python("import acme, toy", DLPATCH_LOG=" Debug ").stderr
    assert "debug, info" in project.python("import dlpatch", code=1, DLPATCH_LOG="loud").stderr


def test_a_report_prints_as_a_table_and_as_json(project):
    project.pack(PLUS_ONE, OPTIONAL)
    result = project.python("""
        import json, acme, toy, dlpatch
        report = dlpatch.apply(engine="toy", vendor=None)
        print(report, json.dumps(report.to_dict()), sep="\\n")
    """)
    *table, data = result.stdout.splitlines()
    assert ["acme.plus_one", "applied", "toy.ops:scale", "Adds", "one."] in [line.split() for line in table]
    assert json.loads(data)["patches"][1] == {
        "id": "acme.Optional",
        "target": "toy.late:ping",
        "state": "skipped",
        "detail": "off until it is named in DLPATCH_ENABLE",
        "remove_when": None,
    }


@pytest.mark.parametrize("file", ["vllm/notes.txt", "vllm.py"])
@pytest.mark.parametrize("imports", ["import dlpatch, vllm", "import vllm, dlpatch"])
def test_a_folder_or_a_script_named_like_an_engine_is_not_that_engine(project, file, imports):
    project.write({file: ""}, project.root)
    project.python(f"""
        {imports}
        try:
            from vllm import _custom_ops
        except ImportError:
            pass
        else:
            raise AssertionError("the engine is installed")
        with refused("The engine vllm is not installed"):
            dlpatch.apply(engine="vllm")
        assert not dlpatch.status().errors
    """)
