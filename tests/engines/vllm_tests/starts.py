"""Options that several of vLLM's own tests share."""

from importlib.metadata import version

import pytest
from packaging.version import Version

from tests.engines.harness import situations

#: The scheduler and the worker live in the process that tests can call into.
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def small(target, family, **changes):
    return situations.small_options(target, family, target.dtypes[0], **changes)


def since(release):
    """Leaves a test out for the releases that lack what it tests."""
    return pytest.mark.skipif(Version(version("vllm")) < Version(release), reason=f"needs vLLM {release}")
