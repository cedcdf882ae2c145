"""The engine and vendor under test, and the ways to start them."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path

from tests.engines.harness.protocol import Options, load_driver
from tests.engines.harness.running import warm_parent
from tests.engines.harness.running.engines import Offline, Server
from tests.engines.harness.running.network import STAY_LOCAL, free_port
from tests.engines.harness.running.observations import Observations
from tests.engines.harness.running.processes import ROOT, Child, EngineError, Remote, python_path

STAND_INS = ROOT / "tests" / "vendors" / "stand_ins"
DTYPES = ("float32", "float16", "bfloat16")  # the most exact first
DESCRIBE_VENDOR = """
import json, sys
from dlpatch.vendors.registry import load
from dlpatch.vendors.tiers import tiers_of
vendor = load(sys.argv[1])
facts = {"device_type": vendor.device_type, "ray_resource": vendor.ray_resource}
facts["has_kernels"] = tiers_of(vendor).has_own or tiers_of(vendor).has_triton
print(json.dumps({"limits": vars(vendor.limits()), "capabilities": vars(vendor.capabilities()), **facts}))
"""
NAME_CARD = """
import json, sys
from dlpatch.vendors.registry import load
print(json.dumps(load(sys.argv[1]).device().name()))
"""


class Target:
    """The engine and vendor of a run. With `cold`, no start is forked from the warm parent."""

    def __init__(
        self, engine, vendor="cpu", simulate=False, chip=None, stand_ins=False, cold=False, cann=None
    ):
        self.engine = engine
        self.vendor = vendor
        self.simulate = simulate
        self.chip = chip
        self.cann = cann
        self.stand_ins = stand_ins
        self.cold = cold
        self.driver = load_driver(engine)
        self.shared_uses = 0
        self._shared = None
        self._shared_key = self._failed_key = None
        self._shared_stack = ExitStack()
        command = self.command(*warm_parent.COMMAND) if simulate else warm_parent.COMMAND
        self._warm_parent = warm_parent.WarmParent(engine, command, self._environment_of(Options(model="")))

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtypes that the device runs, the most exact first."""
        return tuple(dtype for dtype in DTYPES if dtype in self.limits["dtypes"])

    def exact_dtype(self, family) -> str:
        """The most exact dtype in which both the device and the engine run that family."""
        refused = self.driver.refused_dtypes.get(family)
        return next((name for name in self.dtypes if name != refused), refused)

    @property
    def smallest_block(self) -> int:
        """The smallest block that the suite can count on: the vendor's preferred size, else 16."""
        return next(iter(self.limits["block_sizes"]), 16)

    @property
    def limits(self) -> dict:
        return self._description["limits"]

    @property
    def capabilities(self) -> dict[str, bool]:
        return self._description["capabilities"]

    @property
    def ray_resource(self) -> str | None:
        return self._description["ray_resource"]

    @property
    def has_kernels(self) -> bool:
        return self._description["has_kernels"]

    @property
    def decodes_in_graphs(self) -> bool:
        """A vendor without kernels decodes eagerly, because the references read values on the host."""
        return self.capabilities["graphs"] and self.has_kernels

    @property
    def is_host(self) -> bool:
        return self._description["device_type"] == "cpu" and not self.stand_ins

    @cached_property
    def card(self) -> str | None:
        """The name of the real card, if the run is on one."""
        return None if self.is_host or self.evidence != "hardware" else self._ask(NAME_CARD)

    @cached_property
    def _description(self):
        return self._ask(DESCRIBE_VENDOR)

    def _ask(self, script):
        """Runs a script in a process that has the vendor's simulator or its stand-ins."""
        command = self.command(sys.executable, "-c", script, self.vendor)
        return json.loads(subprocess.check_output(command, env=self.environment()).splitlines()[-1])

    @property
    def evidence(self) -> str:
        return "simulated" if self.simulate else "contract" if self.stand_ins else "hardware"

    def assert_fused(self, engine, ops):
        """Checks by the simulator's counts that the vendor's own op ran for each of `ops`."""
        import_module(f"tests.engines.vendors.{self.vendor}.fused_ops").assert_fused(self, engine, ops)

    @property
    def simulator_options(self) -> list[str]:
        chosen = [f"--{name}={value}" for name in ("chip", "cann") if (value := getattr(self, name))]
        return ["--simulate", *chosen] if self.simulate else []

    def command(self, *command) -> list[str]:
        """Returns the command, put under `dlpatch run`."""
        options = "--vendor", self.vendor, *self.simulator_options
        return [sys.executable, "-m", "dlpatch", "run", *options, "--", *command]

    def environment(self, **more) -> dict[str, str]:
        """Returns variables that keep a process off the network and put this environment on its PATH."""
        stand_ins = [STAND_INS / self.vendor] if self.stand_ins else []
        return {
            "OMP_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
            **os.environ,
            **STAY_LOCAL,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": python_path(*stand_ins),
            "PYTHONUNBUFFERED": "1",
            "DLPATCH_VENDOR": self.vendor,
            **more,
        }

    @contextmanager
    def offline(self, options: Options, way_in="import"):
        """Runs the offline API in a child that asks for dlpatch by "import", "apply" or "run".

        The child is a fork of the warm parent, unless the start is about how processes come to be, or has
        variables that imports may read.
        """
        command = [sys.executable, "-m", f"{__package__}.running.offline_child"]
        if way_in == "run" or self.simulate:
            command = self.command(*command)
        is_plain = way_in == "import" and options.ranks == 1 and not options.start_method
        with self._start(Remote, command, options, may_fork=is_plain and not self.cold) as (child, observed):
            child.call("start", self.engine, way_in, options)
            yield Offline(self.driver, options, child, observed)
            with suppress(EngineError):
                child.call("stop", timeout=30)

    @contextmanager
    def serve(self, options: Options):
        """Runs the engine's OpenAI server under `dlpatch run`."""
        port = free_port()
        command = self.command(*self.driver.server_command(options, port))
        with self._start(Child, command, options) as (child, observed):
            server = Server(self.driver, options, child, observed, port)
            with server.client:
                yield server

    def shared(self, start, options: Options, **arguments):
        """Returns `start(options)`, and keeps it running for the next test that asks for the same."""
        self.shared_uses += 1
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

    def _environment_of(self, options):
        environment = self.environment(DLPATCH_SUITE_ENGINE=self.engine)
        environment |= self.driver.environment(options) | options.environment
        _append(environment, "DLPATCH_PACKS", f"{__package__}.running.probe")
        return environment

    @contextmanager
    def _start(self, kind, command, options, may_fork=False):
        self.release()
        with tempfile.TemporaryDirectory(prefix="dlpatch-notes-") as notes:
            # The prefix takes the variable to Ray's workers.
            environment = self._environment_of(options) | {"DLPATCH_SUITE_NOTES": notes}
            forks = may_fork and self._warm_parent.serves(environment)
            if self.simulate:
                os.mkdir(f"{notes}/counts")
                _append(environment, "DLPATCH_SIMULATOR_OPTIONS", f"counts={notes}/counts")
            child = kind(command, environment, warm_parent=self._warm_parent if forks else None)
            try:
                yield child, Observations(Path(notes), self.vendor)
            except BaseException as error:
                if not isinstance(error, EngineError):
                    print(f"--- the end of the engine's output ---\n{child.output()[-12000:]}")
                raise
            finally:
                child.close()


def _append(environment, name, value):
    environment[name] = ",".join(filter(None, [environment.get(name), value]))
