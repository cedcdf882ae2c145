"""Fresh interpreters, since importing dlpatch arms the process that does it."""

import os
import subprocess
import sys

import pytest


@pytest.fixture
def python(tmp_path):
    def run(*arguments, code=0, **variables):
        inherited = {name: value for name, value in os.environ.items() if "DLPATCH_" not in name}
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env={**inherited, "DLPATCH_VENDOR": "cpu", **variables},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == code, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def dlpatch(python):
    return lambda *arguments, **options: python("-m", "dlpatch", *arguments, **options)
