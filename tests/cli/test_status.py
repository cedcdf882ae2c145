import json
import re

from dlpatch import env
from dlpatch.cli.main import COMMANDS
from tests.support.processes import ROOT
from tests.support.project import PLUS_ONE


def test_status_imports_no_engine_and_reports_each_patch(project):
    project.write({"toy/__init__.py": "1 / 0"})
    project.pack(PLUS_ONE, '@pack.add("toy:f", reason="r", vendors=["cuda"])\ndef f(): ...')
    report = json.loads(project.dlpatch("status", "--json", DLPATCH_PACKS="acme").stdout)
    states = {patch["id"]: patch["state"] for patch in report["patches"] if patch["id"].startswith("acme")}
    assert states == {"acme.plus_one": "pending", "acme.f": "skipped"}
    assert report["vendor"] == "cpu" and {"python", "dlpatch", "torch"} <= report["versions"].keys()
    assert {engine["name"]: engine["version"] for engine in report["engines"]}["toy"] == "1.2.0"


def test_status_reports_what_would_stop_a_start(project):
    project.pack('@pack.wrap("toy.absent:f", reason="r")\ndef bad(original): ...')
    result = project.dlpatch("status", code=1, DLPATCH_PACKS="acme,absent")
    assert "error: Cannot load the pack module absent" in result.stdout and result.stderr == ""
    assert "acme.bad  failed" in result.stdout


def test_status_shows_when_a_selected_patch_can_go(project):
    project.pack("""
        pack.add("toy:a", name="a", reason="r", remove_when="toy has it.")(print)
        pack.add("toy:b", name="b", reason="r", remove_when="toy has it.")(print)
        pack.add("toy:c", name="c", reason="r", remove_when="toy 1 is common.", versions="<1")(print)
        pack.add("toy:d", name="d", reason="r")(print)
    """)
    lines = project.dlpatch("status", DLPATCH_PACKS="acme").stdout.splitlines()
    assert [line for line in lines if line.startswith("Remove acme")] == [
        "Remove acme.a, acme.b when: toy has it."
    ]
    report = json.loads(project.dlpatch("status", "--json", DLPATCH_PACKS="acme").stdout)
    conditions = [patch["remove_when"] for patch in report["patches"] if patch["id"].startswith("acme")]
    assert conditions == ["toy has it.", "toy has it.", "toy 1 is common.", None]


def test_help_explains_every_variable_that_the_source_names(project):
    source = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "dlpatch").rglob("*.py"))
    helps = {variable.name: variable.help for variable in env.VARIABLES}
    shown = " ".join(project.dlpatch("--help").stdout.split())
    # `--simulate` sets these two for its command. Users do not.
    for name in set(re.findall(r"\bDLPATCH_[A-Z_]+", source)) - {
        "DLPATCH_SIMULATOR",
        "DLPATCH_SIMULATOR_CANN",
    }:
        assert name in helps, f"{name} is not declared in dlpatch/env.py"
        assert f"{name} {helps[name]}" in shown


def test_help_names_every_command(project):
    lines = project.dlpatch("--help").stdout.splitlines()
    assert set(COMMANDS) <= {line.split()[0] for line in lines if line.startswith("    ")}
