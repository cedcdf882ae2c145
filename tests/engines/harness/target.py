"""The engine and vendor under test, and the ways to start them."""

import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.engines.harness.protocol import Options, load_driver
from tests.engines.harness.running.engines import Offline, Server
from tests.engines.harness.running.network import STAY_LOCAL, free_port
from tests.engines.harness.running.observations import Observations
from tests.engines.harness.running.processes import ROOT, Child, EngineError, Remote, python_path

STAND_INS = ROOT / "tests" / "vendors" / "stand_ins"
SIXTEEN_BIT_VENDORS = ("ascend", "maca")


class Target:
    def __init__(self, engine, vendor="cpu", simulate=False, chip=None, stand_ins=False):
        self.engine = engine
        self.vendor = vendor
        self.simulate = simulate
        self.chip = chip
        self.stand_ins = stand_ins
        self.driver = load_driver(engine)
        self._shared = None
        self._shared_key = self._failed_key = None
        self._shared_stack = ExitStack()

    @property
    def dtypes(self) -> tuple[str, ...]:
        """What the device runs, the most exact first."""
        if self.vendor not in SIXTEEN_BIT_VENDORS:
            return ("float32", "float16", "bfloat16")
        return ("float16",) if (self.chip or "").upper() == "310P" else ("float16", "bfloat16")

    @property
    def smallest_block(self) -> int:
        return 128 if self.vendor == "ascend" else 16

    @property
    def evidence(self) -> str:
        return "simulated" if self.simulate else "contract" if self.stand_ins else "hardware"

    def command(self, *command) -> list[str]:
        """`command` under `dlpatch run`."""
        simulator = ["--simulate", *(["--chip", self.chip] if self.chip else [])] if self.simulate else []
        return [sys.executable, "-m", "dlpatch", "run", "--vendor", self.vendor, *simulator, "--", *command]

    def environment(self, **more) -> dict[str, str]:
        """For a process that stays off the network and finds this environment's commands."""
        return {
            "OMP_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
            **os.environ,
            **STAY_LOCAL,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": python_path(*[STAND_INS / self.vendor] * self.stand_ins),
            "PYTHONUNBUFFERED": "1",
            "DLPATCH_VENDOR": self.vendor,
            **more,
        }

    @contextmanager
    def offline(self, options: Options, way_in="import"):
        """The offline API in a child that asks for dlpatch by "import", "apply" or "run"."""
        command = [sys.executable, "-m", f"{__package__}.running.offline_child"]
        if way_in == "run" or self.simulate:
            command = self.command(*command)
        with self._start(Remote, command, options) as (child, observed):
            child.call("start", self.engine, way_in, options)
            yield Offline(self.driver, options, child, observed)
            with suppress(EngineError):
                child.call("stop", timeout=30)

    @contextmanager
    def serve(self, options: Options):
        """The engine's OpenAI server under `dlpatch run`."""
        port = free_port()
        command = self.command(*self.driver.server_command(options, port))
        with self._start(Child, command, options) as (child, observed):
            server = Server(self.driver, options, child, observed, port)
            with server.client:
                yield server

    def shared(self, start, options: Options, **arguments):
        """`start(options)`, kept running for the next test that asks for the same. Starts are slow."""
        key = (start, options, arguments)
        if key == self._failed_key:
            raise EngineError("This start failed in an earlier test.")
        if not (self._shared and key == self._shared_key and self._shared.is_alive()):
            self.release()
            self._failed_key = key
            self._shared = self._shared_stack.enter_context(start(options, **arguments))
            self._shared_key, self._failed_key = key, None
        return self._shared

    def shared_output(self) -> str:
        return self._shared.child.output() if self._shared else ""

    def release(self):
        """Stop the shared engine: some spin while they are idle."""
        self._shared = self._shared_key = None
        self._shared_stack.close()

    @contextmanager
    def _start(self, kind, command, options):
        self.release()
        with tempfile.TemporaryDirectory(prefix="dlpatch-notes-") as notes:
            # The prefix takes them to Ray's workers.
            environment = self.environment(DLPATCH_SUITE_ENGINE=self.engine, DLPATCH_SUITE_NOTES=notes)
            environment |= self.driver.environment(options) | options.environment
            _append(environment, "DLPATCH_PACKS", f"{__package__}.running.probe")
            if self.simulate:
                os.mkdir(f"{notes}/counts")
                _append(environment, "DLPATCH_SIMULATOR_OPTIONS", f"counts={notes}/counts")
            child = kind(command, environment)
            try:
                yield child, Observations(Path(notes))
            except BaseException as error:
                if not isinstance(error, EngineError):
                    print(f"--- the end of the engine's output ---\n{child.output()[-12000:]}")
                raise
            finally:
                child.close()


def _append(environment, name, value):
    environment[name] = ",".join(filter(None, [environment.get(name), value]))
