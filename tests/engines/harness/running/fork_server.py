"""The warm parent's own process. It imports an engine once, and forks for each offline start.

Nine tenths of a start with a tiny model are imports. It must run no thread and touch no device itself.
"""

import contextlib
import fcntl
import gc
import importlib
import json
import multiprocessing.util
import os
import socket
import sys
import threading
import traceback

from tests.engines.harness.running.offline_child import Script
from tests.engines.harness.running.processes import answer_calls

# The slow modules that every start imports, in a start's own order. A release may lack some.
PRELOADED = {
    "lmdeploy": [
        "lmdeploy",
        "lmdeploy.hf_configs",
        "transformers.image_processing_utils",
        "transformers.models.auto.tokenization_auto",
        "lmdeploy.pytorch.engine",
        "lmdeploy.pytorch.engine.executor.uni_executor",
        "lmdeploy.pytorch.nn",
    ],
    "vllm": [
        "vllm.entrypoints.llm",
        "vllm.entrypoints.common.cli_args",
        "vllm.model_executor.layers.quantization.online.base",
    ],
    "sglang": ["sglang.srt.entrypoints.engine", "sglang.srt.models.registry"],
}
# How many workers a start on one rank may spawn.
SPAWNED_WORKERS = {"lmdeploy": 0, "vllm": 1, "sglang": 2}

_MESSAGE_BYTES = 1 << 17
_MOST_DESCRIPTORS = 200


class ForkServer:
    def preload(self, engine):
        self.engine = engine
        importlib.import_module("dlpatch")
        for module in PRELOADED[engine]:
            try:
                importlib.import_module(module)
            except ModuleNotFoundError as error:
                if not f"{module}.".startswith(f"{error.name}."):
                    raise
        if engine == "vllm":
            # To keep CUDA out of this process, vLLM imports everything again to look at a model's class.
            sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda task: task()
        assert threading.active_count() == 1, f"A fork would lose these threads: {threading.enumerate()}"
        gc.freeze()

    def fork(self, address, variables, folder):
        """Starts a process that behaves as `offline_child` would in that folder, and returns its id."""

        def run():
            enter(folder, variables)
            if "DLPATCH_DISABLE" in variables:
                sys.modules["dlpatch"].revert()
            if variables.keys() & {"DLPATCH_DISABLE", "DLPATCH_ENABLE"}:
                sys.modules["dlpatch"].apply(self.engine)
            spawn_from_spares(SPAWNED_WORKERS[self.engine])
            answer_calls(address, Script())

        return run_forked(run)

    def wait(self, pid):
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def enter(folder, variables):
    """Gives a fork a session of its own, and the folder's file for its output."""
    os.setsid()
    os.chdir(folder)
    with open("output", "ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    os.environ.update(variables)


def run_forked(function):
    """Runs the function as the whole life of a new process."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        function()
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


def spawn_from_spares(count):
    """Forks spare processes now, and lets `multiprocessing` use them in place of new interpreters.

    Such a worker is still a child of the engine, gets its arguments by pickle, and inherits nothing that
    the engine did while it started. Only its imports are done already.
    """
    spares = []
    for _ in range(count):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)

        def run(ours=ours, theirs=theirs):
            for link in (ours, *(link for _, link in spares)):
                link.close()
            _become_worker(theirs)

        spares.append((run_forked(run), ours))
        theirs.close()
    spawn, owner = multiprocessing.util.spawnv_passfds, os.getpid()

    def spawn_from_spare(path, arguments, descriptors):
        if not (spares and "--multiprocessing-fork" in arguments and os.getpid() == owner):
            return spawn(path, arguments, descriptors)
        pid, link = spares.pop()
        descriptors = sorted(set(map(int, descriptors)))
        message = json.dumps([arguments[-2], descriptors, dict(os.environ)])
        with link:
            socket.send_fds(link, [message.encode()], descriptors)
        return pid

    multiprocessing.util.spawnv_passfds = spawn_from_spare


def _become_worker(link):
    with link:
        message, received, _, _ = socket.recv_fds(link, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
    if not message:
        return
    program, numbers, variables = json.loads(message)
    # The program names its descriptors by number, and those that arrived may sit on these numbers.
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers + received) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = ["-c", "--multiprocessing-fork"]
    exec(program, {})


if __name__ == "__main__":
    answer_calls(sys.argv[-1], ForkServer())
