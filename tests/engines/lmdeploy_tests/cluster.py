"""lmdeploy's proxy with nodes behind it, all on loopback."""

import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import openai

from tests.engines.harness.running.engines import Server
from tests.engines.harness.running.network import free_port
from tests.engines.harness.running.observations import Observations
from tests.engines.harness.running.processes import TIMEOUT, Child


def get(url):
    with urllib.request.urlopen(url, timeout=60) as answer:
        return json.loads(answer.read())


class Proxy(Server):
    """It has no /health, and no models until a node has joined."""

    def __init__(self, target, options, strategy, **variables):
        port, protocol = free_port(), "RDMA" if "Mooncake" in options.server_arguments else "TCP"
        command = ["lmdeploy", "serve", "proxy", "--server-name", "127.0.0.1", "--server-port", str(port)]
        command += ["--serving-strategy", strategy, "--migration-protocol", protocol]
        command.append("--disable-cache-status")
        self.child = Child(target.command(*command), target.environment(**options.environment, **variables))
        self.driver, self.options, self.model, self.name = (
            target.driver,
            options,
            options.model,
            options.model,
        )
        self.dtype, self.url = options.dtype, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=TIMEOUT)

    def nodes(self):
        try:
            return get(f"{self.url}/nodes/status")
        except OSError:
            time.sleep(0.5)
            return None

    def unfinished(self):
        return [node["unfinished"] for node in self.nodes().values()]


class Cluster:
    def __init__(self, target, options, folder, stack):
        self.target, self.options, self.folder, self.stack = target, options, Path(folder), stack
        self.ports, self.nodes = {}, {}

    def start_proxy(self, strategy="DistServe", **variables):
        self.proxy = Proxy(self.target, self.options, strategy, **variables)
        self.stack.callback(self.proxy.child.close)
        self.proxy.child.wait_for(lambda: self.proxy.nodes() is not None, "the proxy answered")

    def start_nodes(self, *roles, **variables):
        """A role that ran before comes back on its port."""
        with ThreadPoolExecutor() as pool:
            self.nodes |= zip(roles, pool.map(lambda role: self._node(role, variables), roles), strict=True)

    def _node(self, role, variables):
        port = self.ports.setdefault(role, free_port())
        flags = [*self.options.server_arguments, "--role", role, "--proxy-url", self.proxy.url]
        options = replace(self.options, server_arguments=flags)
        notes = self.folder / f"{role}-{time.monotonic_ns()}"
        notes.mkdir()
        probe = {
            "DLPATCH_SUITE_ENGINE": "lmdeploy",
            "DLPATCH_SUITE_NOTES": str(notes),
            "DLPATCH_PACKS": "tests.engines.harness.running.probe",
        }
        command = self.target.command(*self.target.driver.server_command(options, port))
        child = Child(command, self.target.environment(**probe | options.environment | variables))
        self.stack.callback(child.close)
        return Server(self.target.driver, options, child, Observations(notes, self.target.vendor), port)

    def output(self):
        members = {"proxy": self.proxy, **self.nodes}
        return "\n".join(
            f"--- {name} ---\n{member.child.output()[-5000:]}" for name, member in members.items()
        )


@contextmanager
def cluster(target, options, folder, strategy="DistServe", roles=("Prefill", "Decode")):
    with ExitStack() as stack:
        started = Cluster(target, options, folder, stack)
        started.start_proxy(strategy)
        started.start_nodes(*roles)
        yield started
