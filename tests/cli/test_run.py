import signal
import subprocess
import sys

import pytest

from dlpatch.vendors.registry import BUILT_IN, load
from tests.runtime.test_vendors import install_card
from tests.support.processes import environment
from tests.support.project import PLUS_ONE

SIMULATED = next(name for name in BUILT_IN if load(name).simulated_chips)


def test_the_command_and_its_children_are_patched(project):
    project.pack(PLUS_ONE, folder=project.root)
    command = f"cd / && {sys.executable} -c 'import sys, toy; print(toy.scale(1), sys.argv[1:])' --vendor --"
    result = project.dlpatch("run", "--", "sh", "-c", command, DLPATCH_PACKS="acme")
    assert (result.stdout, result.stderr) == ("3 ['--vendor', '--']\n", "")


def test_the_exit_code_passes_through(project):
    project.dlpatch("run", "sh", "-c", "exit 42", code=42)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_command(project, number):
    command = [sys.executable, "-m", "dlpatch", "run", "--", "sh", "-c", "echo ready; exec sleep 300"]
    with subprocess.Popen(command, env=environment(**project.variables()), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            process.send_signal(number)
            assert process.wait(60) == -number
        finally:
            process.kill()


def test_vendor_and_simulator(project):
    install_card(project)
    project.pack('@pack.add("toy:f", reason="r", vendors=["card"], requires={"chip": "X2"})\ndef f(): ...')
    options = ["--vendor", "CARD", "--simulate", "--chip", "x2"]
    project.dlpatch("run", *options, "--", sys.executable, "-c", "import toy; toy.f()", DLPATCH_PACKS="acme")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["run"], 2, "nothing to run"),
        (["run", "--vendor", "crad", "--", "true"], 2, f"Choose from {', '.join(BUILT_IN)}, card, none"),
        (
            ["run", "--vendor", "cpu", "--simulate", "--", "true"],
            2,
            f"cpu has no simulator. Choose from {SIMULATED}",
        ),
        (["run", "--vendor", "card", "--simulate", "--chip", "Y", "--", "true"], 2, "Choose from X1, X2"),
        (["run", "--chip", "X1", "--", "true"], 2, "add --simulate"),
        (["run", "--cann", "9", "--", "true"], 2, "add --simulate"),
        (["run", "--vendor", "card", "--simulate", "--cann", "9", "--", "true"], 2, "drop --cann"),
        (["run", "--vendor", SIMULATED, "--simulate", "--cann", "8", "--", "true"], 2, "one of 8.3, 8.5, 9"),
        (["run", "--", "no-such-command"], 127, "command not found"),
        (["run", "--", "site/helpers.py"], 126, "Permission denied"),
        (["status", "--vendor", "crad"], 2, "did you mean card?"),
        (["stats"], 2, "status"),
    ],
)
def test_bad_input_gets_one_line(project, arguments, code, words):
    install_card(project)
    (line,) = project.dlpatch(*arguments, code=code).stderr.splitlines()
    assert line.startswith("dlpatch: error: ") and words in line


def test_an_engine_that_would_fail_gets_one_line_and_is_not_started(project):
    project.write({"vllm/__init__.py": "print('started')"})
    result = project.dlpatch("run", "--", sys.executable, "-m", "vllm", code=2, DLPATCH_DISABLE="vlm")
    (line,) = result.stderr.splitlines()
    assert "did you mean vllm?" in line and result.stdout == ""
