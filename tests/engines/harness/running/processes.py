"""Child processes that are watched while they work, and leave nothing behind."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[4]
TIMEOUT = 300  # seconds; only a hang on a busy machine takes this long
# How many engine processes this run has started: "cold" in a new interpreter, "warm" by a fork.
STARTS = Counter()


class EngineError(Exception):
    """A child refused, failed or died. The message holds the end of its output."""


def launch(command, environment, folder) -> subprocess.Popen:
    with open(folder / "output", "wb") as output:
        return subprocess.Popen(
            command,
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


class Child:
    """A command in a session of its own, with its output in a file."""

    def __init__(self, command, environment, warm_parent=None, is_engine=True):
        self.folder = Path(tempfile.mkdtemp(prefix="dlpatch-"))
        self._descendants = set()
        self.process = (warm_parent.launch if warm_parent else launch)(command, environment, self.folder)
        if is_engine:
            STARTS["warm" if warm_parent else "cold"] += 1

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    def failure(self, what) -> EngineError:
        return EngineError(f"{what}\n--- the end of its output ---\n{self.output()[-12000:]}")

    def wait_for(self, ready, what, timeout=TIMEOUT):
        """Poll `ready`, which should block for a moment, until it is true."""
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None
            if result := ready():
                return result
            if ended:
                raise self.failure(f"The process ended with {self.process.returncode} before {what}.")
            if time.monotonic() > deadline:
                raise self.failure(f"{timeout} s passed before {what}.")

    def processes(self) -> list[psutil.Process]:
        """Returns the living processes of its session, and remembers descendants that may leave it."""
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.process.pid:
                    self._descendants.update([process, *process.children(recursive=True)])
        return [process for process in self._descendants if is_alive(process)]

    def survivors(self, seconds) -> list[psutil.Process]:
        deadline = time.monotonic() + seconds
        while (alive := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return alive

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


class Remote(Child):
    """A child that runs `answer_calls`. The address to give that is the last word of its command."""

    def __init__(self, command, environment, **options):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/calls")
            listener.listen()
            listener.settimeout(0.2)
            super().__init__([*command, f"{folder}/calls"], environment, **options)

            def accept():
                with contextlib.suppress(TimeoutError):
                    return listener.accept()[0]

            try:
                self.connection = Connection(self.wait_for(accept, "it connected").detach())
            except BaseException:
                self.close()
                raise

    def call(self, method, *arguments, timeout=TIMEOUT):
        try:
            self.connection.send((method, arguments))
            self.wait_for(lambda: self.connection.poll(0.2), f"`{method}` returned", timeout)
            succeeded, result = self.connection.recv()
        except (EOFError, ConnectionError):
            raise self.failure(f"The process died in `{method}`.") from None
        if not succeeded:
            raise self.failure(result)
        return result


def answer_calls(address, service):
    """Run the methods of `service` for a `Remote`, until that goes away."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        connection = Connection(link.detach())
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            try:
                connection.send((True, getattr(service, method)(*arguments)))
            except Exception:
                connection.send((False, traceback.format_exc()))
            if method == "stop":
                return


def python_path(*first) -> str:
    return os.pathsep.join(filter(None, [*map(str, first), str(ROOT), os.environ.get("PYTHONPATH")]))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def hide_device_libraries():
    """transformers imports these when they are installed, and they do not load beside a plain CPU torch."""
    from importlib.metadata import entry_points

    backends = [backend.module for backend in entry_points(group="torch.backends")]
    sys.modules.update(dict.fromkeys([*backends, "timm", "torchvision", "torchaudio", "triton"]))
