"""Runs commands in fresh processes. Importing dlpatch asks for patches, so tests rarely do it themselves."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**variables):
    """This process's environment without dlpatch's variables, and with these. None removes a variable."""
    inherited = {name: value for name, value in os.environ.items() if "DLPATCH_" not in name}
    return {name: str(value) for name, value in (inherited | variables).items() if value is not None}


def run(*command, code=0, cwd=None, timeout=300, **variables):
    """Runs the command with these variables, and checks its exit code unless `code` is None."""
    result = subprocess.run(
        [str(word) for word in command],
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert code in (None, result.returncode), f"exit {result.returncode}\n{result.stdout}{result.stderr}"
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def dlpatch(*arguments, **options):
    return python("-m", "dlpatch", *arguments, **options)
