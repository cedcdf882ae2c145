"""A process in which scenarios run, because the tests' own process must not import dlpatch or lmdeploy."""

import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager

import pytest

from tests.engines.harness.running.processes import Remote, answer_calls

SECONDS_FOR_A_FORK = 200
RAISED = 3
# Most of the time of a start goes to importing these.
SLOW_IMPORTS = ("torch._dynamo", "transformers", "fastapi", "openai", "aiohttp")


@contextmanager
def scenario_runner(target):
    """Starts the process. It also has the patch of prefill scheduling, which `cpu` does not need."""
    environment = target.environment(DLPATCH_ENABLE="lmdeploy.isolate_cached_prefill")
    child = Remote([sys.executable, "-m", __name__], environment)
    try:
        yield child
    finally:
        child.close()


class Scenarios:
    """Runs scenarios by their names, which are `module.function` in the folder `scenarios`."""

    def run(self, name, *arguments):
        importlib.import_module("dlpatch")
        module, function = name.rsplit(".", 1)
        try:
            return getattr(importlib.import_module(f"{__package__}.scenarios.{module}"), function)(*arguments)
        except (SystemExit, pytest.fail.Exception) as failure:
            # Neither is an `Exception`, so either would end the process and the later scenarios.
            raise AssertionError(str(failure)) from failure

    def run_in_fork(self, name, variables):
        """Returns "passed", "raised", "crashed" or "hung", and the output. Never call `run` before it."""
        for module in SLOW_IMPORTS:
            importlib.import_module(module)

        def run(output):
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
            os.environ.update(variables)
            try:
                self.run(name)
            except Exception:
                traceback.print_exc()
                os._exit(RAISED)
            os._exit(0)

        with tempfile.TemporaryFile("a+", errors="replace") as output:
            fork = multiprocessing.get_context("fork").Process(target=run, args=[output])
            fork.start()
            # `join` would also wait for the processes that the fork has started.
            deadline = time.monotonic() + SECONDS_FOR_A_FORK
            while fork.is_alive() and time.monotonic() < deadline:
                time.sleep(0.1)
            outcome = {0: "passed", RAISED: "raised", None: "hung"}.get(fork.exitcode, "crashed")
            fork.kill()
            output.seek(0)
            return outcome, output.read()


if __name__ == "__main__":
    answer_calls(sys.argv[-1], Scenarios())
