"""Functions that `test_children.py` runs in a process of their own."""

import os
import signal
import subprocess
import sys
import time

import dlpatch
from dlpatch.verify.children import progress


def leave_a_worker(job):
    progress(job)
    return subprocess.Popen(["sleep", "600"]).pid


def is_passive(job):
    return sys.modules["dlpatch.runtime.activation"].runtime.is_passive


def refuse(job):
    raise dlpatch.errors.UnsupportedError("It needs ALiBi.\nChoose another model.")


def get_killed(job):
    os.kill(os.getpid(), signal.SIGKILL)


def wait(path):
    path.with_suffix(".draft").write_text(str(leave_a_worker("waiting")))
    path.with_suffix(".draft").rename(path)
    time.sleep(600)
