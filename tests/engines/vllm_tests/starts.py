"""Options that several of vLLM's own tests share."""

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.protocol import is_before

#: The scheduler and the worker live in the process that tests can call into.
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def small(target, family, **changes):
    return situations.small_options(target, family, target.dtypes[0], **changes)


def since(release):
    """Leaves a test out for the releases that lack what it tests."""
    return pytest.mark.skipif(is_before("vllm", release), reason=f"needs vLLM {release}")
