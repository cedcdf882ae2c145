"""Starts engines by forking a process that has imported the engine already. `fork_server` is that process."""

import atexit
import contextlib
import os
import signal
import sys

import psutil

from tests.engines.harness.running.processes import EngineError, Remote, is_alive

# These may differ between the forks. Any other variable may have been read during the imports.
LATE_VARIABLES = {
    "DLPATCH_DISABLE",
    "DLPATCH_ENABLE",
    "DLPATCH_SUITE_NOTES",
    "PYTEST_CURRENT_TEST",
    "SUITE_LIST_TENSORS",
    "SUITE_REFUSE_MIXED",
    "VLLM_ENABLE_V1_MULTIPROCESSING",
}
_SIMULATOR_OPTIONS = "DLPATCH_SIMULATOR_OPTIONS"
COMMAND = [sys.executable, "-m", f"{__package__}.fork_server"]


class WarmParent:
    """One process an engine, started when it is first needed, from which offline starts are forked."""

    def __init__(self, engine, command, environment):
        self._engine = engine
        self._command = command
        self._environment = _without_late_variables(environment)
        self._remote = self._error = None

    def serves(self, environment) -> bool:
        return _without_late_variables(environment) == self._environment

    def launch(self, command, environment, folder):
        """Stands in for `processes.launch`, for the command of `offline_child`."""
        remote = self._started()
        # A start's output includes what the imports printed.
        (folder / "output").write_text(remote.output())
        (folder / "counts").symlink_to(f"{environment['DLPATCH_SUITE_NOTES']}/counts")
        variables = {name: value for name, value in environment.items() if name in LATE_VARIABLES}
        return Fork(remote.call("fork", command[-1], variables, str(folder)), remote)

    def _started(self):
        if self._error:
            raise self._error
        if not self._remote:
            try:
                # The simulator reads this once. The path is relative to the folder that each fork works in.
                options = filter(None, [self._environment.get(_SIMULATOR_OPTIONS), "counts=counts"])
                self._remote = Remote(
                    self._command, self._environment | {_SIMULATOR_OPTIONS: ",".join(options)}
                )
                atexit.register(self._remote.close)
                self._remote.call("preload", self._engine)
            except EngineError as error:
                self._error = error
                raise
        return self._remote


class Fork:
    """A child of the warm parent, with the part of `subprocess.Popen`'s interface that the suite uses."""

    def __init__(self, pid, parent):
        self.pid = pid
        self.returncode = None
        self._parent = parent
        self._process = psutil.Process(pid)

    def poll(self):
        return None if is_alive(self._process) else self.wait()

    def wait(self):
        if self.returncode is None:
            self.returncode = self._parent.call("wait", self.pid)
        return self.returncode

    def kill(self):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _without_late_variables(environment):
    return {name: value for name, value in environment.items() if name not in LATE_VARIABLES}
