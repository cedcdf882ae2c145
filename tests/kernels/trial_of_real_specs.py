"""Tries this process's vendor at real models' sizes, and fails if a kernel is refused, wrong or untried."""

import logging
import os

from dlpatch.engines.shared import active


def fail_if_untried(record):
    assert "untried" not in record.getMessage(), record.getMessage()
    return True


if __name__ == "__main__":
    os.environ["DLPATCH_TRIAL"] = "again"
    logging.getLogger("dlpatch").addFilter(fail_if_untried)
    context = active.context()
    context.device.bind(0)

    import torch

    from tests.kernels.real_specs import real_specs

    for dtype in context.limits.dtypes:
        for contract, spec in real_specs(getattr(torch, dtype)):
            context.build(contract, spec)
    assert context.dispatcher.refusals == {}, context.dispatcher.refusals
