"""Each side's process: what comes back from it, how its failure is told, and that it leaves nothing."""

import logging
import multiprocessing
import signal
import time

import psutil
import pytest

from dlpatch.errors import DlpatchError
from dlpatch.verify import children
from tests.support.processes import ROOT, environment

WORKER_FAILS = """\
Ignoring an import error: ImportError: no matter
\x1b[0;36m(Core pid=7)\x1b[0m ERROR 01-01 [core.py:9] Traceback (most recent call last):
(Core pid=7) ERROR 01-01 [core.py:9]     raise ValueError(message)
(Core pid=7) ERROR 01-01 [core.py:9] {}
Traceback (most recent call last):
RuntimeError: Engine core initialization failed.
"""


@pytest.fixture
def call(tmp_path):
    def run(name, job=None, patched=False):
        options = {"title": "acme", "log": tmp_path / "acme.log", "environment": environment(PYTHONPATH=ROOT)}
        return children.call(f"tests.verify.sides:{name}", job, patched=patched, **options)

    return run


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_progress_is_shown_and_workers_are_ended(call, caplog):
    with caplog.at_level(logging.INFO, "dlpatch"):
        worker = call("leave_a_worker", "half-way")
    assert caplog.messages == ["half-way"]
    wait_until(lambda: has_ended(worker))


def test_transformers_process_has_no_patches(call):
    assert call("is_passive") and not call("is_passive", patched=True)


def test_a_refusal_comes_back_whole(call):
    with pytest.raises(DlpatchError, match=r"^It needs ALiBi.\nChoose another model.$"):
        call("refuse")


def test_a_killed_process_is_put_down_to_memory(call, tmp_path):
    with pytest.raises(
        DlpatchError, match=rf"(?s)^acme could not run .* memory.*--layers.*{tmp_path}/acme.log"
    ):
        call("get_killed")


def test_workers_end_when_the_command_is_killed(call, tmp_path):
    command = multiprocessing.get_context("fork").Process(target=call, args=("wait", tmp_path / "pid"))
    command.start()
    wait_until((tmp_path / "pid").exists)
    command.kill()
    command.join()
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize(
    ("output", "code", "cause"),
    [
        # SGLang kills itself when a worker fails.
        (WORKER_FAILS.format("dlpatch.errors.UnsupportedError: No FP8."), -signal.SIGKILL, "No FP8."),
        (WORKER_FAILS.format("KeyError: 'w'"), 1, "It raised:\n  KeyError: 'w'\n  RuntimeError: Engine core"),
        (WORKER_FAILS.format("torch.OutOfMemoryError: 2 GiB"), 1, "Cut the model with --layers"),
        ("usage: vllm [-h]\nvllm: error: unrecognized arguments: -x\n", 2, "code 2:\n  vllm: error: unrec"),
        ("loading\n", -signal.SIGSEGV, "crashed with the signal 11"),
    ],
)
def test_the_cause_is_read_from_the_workers_output(output, code, cause):
    assert cause in children.describe_failure(output, code)
