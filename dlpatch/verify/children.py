"""Runs one side in a process of its own, shows its progress, and says why it failed."""

from __future__ import annotations

import itertools
import logging
import os
import pickle
import pkgutil
import re
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from dlpatch.env import logger
from dlpatch.errors import DlpatchError

__all__ = ["call", "describe_failure", "progress", "serve"]

_PROGRESS = "dlpatch verify: "
_SERVE = "from dlpatch.verify.children import serve; serve()"
_PASSIVE = "import _dlpatch_entry; _dlpatch_entry.passive_import(); "
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 60
_SECONDS_TO_END = 30

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_REFUSAL = re.compile(r"\bdlpatch\.errors\.\w+: (.+)")
_EXCEPTION = re.compile(r"(?:^|[\])] )(?:\w+\.)*(\w*(?:Error|Exception)(?:: .+)?)$", re.MULTILINE)
_MEMORY = re.compile(r"out of memory|MemoryError|(?:can't|cannot) allocate|not enough memory", re.IGNORECASE)
_MEMORY_REMEDY = "Cut the model with --layers, or free some memory."


def call(
    function: str, job: object, *, title: str, log: Path, environment: Mapping[str, str], patched: bool
) -> Any:
    """Returns `function(job)`, run in a new process. Raises `DlpatchError` with the cause if that fails.

    When it returns, that process and its workers have ended, so their memory is free.
    """
    question, outcome = log.with_suffix(".job"), log.with_suffix(".outcome")
    question.write_bytes(pickle.dumps(job))
    script = _SERVE if patched else _PASSIVE + _SERVE
    child = subprocess.Popen(
        [sys.executable, "-u", "-c", script, function, question, outcome],
        env={**environment, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert child.stdin is not None
    relay = threading.Thread(target=_relay, args=(child.stdout, log), daemon=True)
    relay.start()
    try:
        _wait(child, outcome, title, log)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        child.stdin.close()
        # Every worker holds the pipe, so it closes when the last of them has ended.
        relay.join(_SECONDS_TO_END)
        question.unlink()
    if not outcome.exists():
        cause = describe_failure(log.read_text(errors="replace"), child.returncode)
        raise DlpatchError(f"{title} could not run the model. {cause}\nIts output is in {log}.")
    result = pickle.loads(outcome.read_bytes())
    outcome.unlink()
    if isinstance(result, DlpatchError):
        raise result
    return result


def _wait(child: subprocess.Popen[bytes], outcome: Path, title: str, log: Path) -> None:
    for seconds in itertools.count(1):
        # A process that has given its outcome may still hang in the engine's own shutdown.
        is_ending = outcome.exists()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS_TO_END if is_ending else 1)
        if is_ending or child.returncode is not None:
            return
        if seconds % _SECONDS_BETWEEN_SIGNS_OF_LIFE == 0:
            logger.info("%s has run for %d s; its output is in %s", title, seconds, log)


def _relay(output: IO[bytes], log: Path) -> None:
    with output, log.open("wb", buffering=0) as file:
        for line in output:
            file.write(line)
            text = line.decode(errors="replace").rstrip()
            _, is_progress, message = text.partition(_PROGRESS)
            logger.log(logging.INFO if is_progress else logging.DEBUG, "%s", message or text)


def describe_failure(output: str, code: int) -> str:
    """Returns the cause of a failure, from the output of a process and its workers and from its exit code."""
    output = _COLOUR.sub("", output)
    if refusal := _REFUSAL.search(output):
        return refusal[1]
    # A worker's exception comes first, and what it caused in the other processes follows.
    exceptions = list(dict.fromkeys(_EXCEPTION.findall(output.partition("Traceback")[2])))
    if exceptions:
        cause = "".join(f"\n  {line}" for line in dict.fromkeys([*exceptions[:2], exceptions[-1]]))
        return f"It raised:{cause}" + (f"\n{_MEMORY_REMEDY}" if _MEMORY.search(cause) else "")
    if code == -signal.SIGKILL:
        return f"It was killed, most likely for lack of memory. {_MEMORY_REMEDY}"
    if code < 0:
        return f"It crashed with the signal {-code} ({signal.strsignal(-code)})."
    lines = [line for line in output.splitlines() if line.strip() and _PROGRESS not in line]
    # argparse prints its whole usage before the error.
    last = [line for line in lines[-1:] if ": error: " in line] or lines[-3:]
    return f"It ended with the code {code}:" + "".join(f"\n  {line}" for line in last)


def progress(message: str) -> None:
    """Shows a line to the user, from the process that `call` started."""
    print(f"{_PROGRESS}{message}", flush=True)


def serve() -> None:
    """Is the main function of the process that `call` starts."""
    function, question, outcome = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        result = pkgutil.resolve_name(function)(pickle.loads(question.read_bytes()))
    except DlpatchError as error:
        traceback.print_exc()
        result = DlpatchError(str(error))
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code)
        os._exit(stop.code if isinstance(stop.code, int) else 1)
    except BaseException:
        traceback.print_exc()
        # An engine that failed half-way has threads and handlers that would keep the process alive.
        os._exit(1)
    draft = outcome.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(result))
    draft.replace(outcome)
    if isinstance(result, DlpatchError):
        os._exit(2)


def _end_with_parent() -> None:
    # The parent never writes to this pipe, so the read returns when the parent has gone.
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
