"""A process in which scenarios run: the tests' own process must not import dlpatch or lmdeploy."""

import importlib
import multiprocessing
import os
import sys
from contextlib import contextmanager

import pytest

from tests.engines.harness.running.processes import TIMEOUT, Remote, answer_calls


@contextmanager
def scenario_runner(target, **variables):
    command = [sys.executable, "-m", __name__]
    child = Remote(target.command(*command) if target.simulate else command, target.environment(**variables))
    try:
        yield child
    finally:
        child.close()


class Scenarios:
    """`name` is "module.function" in this folder."""

    def run(self, name, *arguments):
        importlib.import_module("dlpatch")
        module, function = name.split(".")
        try:
            return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)
        except (SystemExit, pytest.fail.Exception) as failure:  # neither may end the later scenarios
            raise AssertionError(str(failure)) from failure

    def run_afresh(self, name, variables):
        """In a fork, which is spared the slow imports. Returns the exit status."""
        for slow in ("torch._dynamo", "transformers"):
            importlib.import_module(slow)

        def run():
            os.environ.update(variables)
            try:
                self.run(name)
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
                os._exit(1)
            os._exit(0)

        fork = multiprocessing.get_context("fork").Process(target=run)
        fork.start()
        fork.join(TIMEOUT / 5)
        fork.kill()
        fork.join()
        return fork.exitcode


if __name__ == "__main__":
    answer_calls(sys.argv[-1], Scenarios())
