import json

from dlpatch.cli.main import COMMANDS
from tests.support.project import PLUS_ONE


def test_status_imports_no_engine_and_reports_each_patch(project):
    project.write({"toy/__init__.py": "1 / 0"})
    project.pack(PLUS_ONE, '@pack.add("toy:f", reason="r", vendors=["ascend"])\ndef f(): ...')
    report = json.loads(project.dlpatch("status", "--json", DLPATCH_PACKS="acme").stdout)
    states = {patch["id"]: patch["state"] for patch in report["patches"] if patch["id"].startswith("acme")}
    assert states == {"acme.plus_one": "pending", "acme.f": "skipped"}
    assert report["vendor"] == "cpu" and {"python", "dlpatch", "torch"} <= report["versions"].keys()
    assert {engine["name"]: engine["version"] for engine in report["engines"]}["toy"] == "1.2.0"


def test_status_reports_what_would_stop_a_start(project):
    project.pack('@pack.wrap("toy.absent:f", reason="r")\ndef bad(original): ...')
    result = project.dlpatch("status", code=1, DLPATCH_PACKS="acme,absent")
    assert "error: cannot load the pack module absent" in result.stdout and result.stderr == ""
    assert "acme.bad  failed" in result.stdout


def test_help_names_every_command(project):
    lines = project.dlpatch("--help").stdout.splitlines()
    assert set(COMMANDS) <= {line.split()[0] for line in lines if line.startswith("    ")}
