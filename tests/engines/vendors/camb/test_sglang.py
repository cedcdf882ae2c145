"""SGLang's own MLU backend stays off."""

import subprocess
import sys

import pytest


@pytest.mark.long
@pytest.mark.smoke_moe
@pytest.mark.engine("sglang")
@pytest.mark.parametrize(("disabled", "expected"), [("", "False"), ("camb_sglang.no_mlu_backend", "True")])
def test_sglangs_own_mlu_backend_is_off(target, disabled, expected):
    script = "import dlpatch; from sglang.srt.layers import layernorm; print(layernorm._is_mlu)"
    environment = target.environment(DLPATCH_DISABLE=disabled)
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()[-1]
        == expected
    )
