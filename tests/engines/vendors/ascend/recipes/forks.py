"""Runs `vllm serve` in forks of one process that has imported vLLM, because imports are most of a start."""

import asyncio
import atexit
import gc
import importlib
import sys

from tests.engines.harness.running import fork_server
from tests.engines.harness.running.processes import Child, Remote, answer_calls
from tests.engines.harness.running.warm_parent import Fork

_MODULES = [
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.executor.multiproc_executor",
]
# vLLM always spawns its API servers.
_SPARES = 2


class Launcher:
    """The side of the measuring process."""

    def __init__(self, target, environment):
        self._remote = Remote(target.command(sys.executable, "-m", __name__), environment)
        atexit.register(self._remote.close)
        self._remote.call("preload", "vllm")

    def start(self, recipe, only_checks=False) -> Child:
        return Child((only_checks, [recipe.model, *recipe.words]), recipe.environment, warm_parent=self)

    def launch(self, command, environment, folder):
        (folder / "output").touch()
        return Fork(self._remote.call("serve", *command, environment, str(folder)), self._remote)


class _Server(fork_server.ForkServer):
    def preload(self, engine):
        super().preload(engine)
        for module in _MODULES:
            importlib.import_module(module)
        gc.freeze()

    def serve(self, only_checks, words, variables, folder):
        def run():
            from prometheus_client import values
            from vllm.entrypoints.cli import main, serve

            fork_server.enter(folder, variables | {"PROMETHEUS_MULTIPROC_DIR": folder})
            # It is chosen at the import, and several API servers need the kind that is shared.
            values.ValueClass = values.get_value_class()
            if only_checks:
                serve.run_server = _check
                serve.run_multi_api_server = lambda arguments: asyncio.run(_check(arguments))
            else:
                fork_server.spawn_from_spares(_SPARES)
            sys.argv = ["vllm", "serve", *words]
            main.main()

        return fork_server.run_forked(run)


async def _check(arguments):
    """Does what a start does before it loads a model."""
    from vllm import AsyncEngineArgs
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    if name := arguments.tool_call_parser:
        ToolParserManager.get_tool_parser(name)
    if name := arguments.reasoning_parser:
        ReasoningParserManager.get_reasoning_parser(name)
    AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


if __name__ == "__main__":
    answer_calls(sys.argv[-1], _Server())
