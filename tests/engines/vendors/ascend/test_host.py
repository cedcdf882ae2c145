"""The allocator's and HCCL's settings hold in an engine's processes, show in `status`, and go at `revert`."""

import json
import os
import sys

import pytest

from tests.support.processes import run

pytestmark = [pytest.mark.long, pytest.mark.simulator]

NAMES = "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "HCCL_OP_EXPANSION_MODE"
RANK = """
import json, os, torch, torch_npu
kept = torch.empty(8, device="npu")
print(json.dumps([torch.npu.memory_snapshot()[0]["is_expandable"], os.environ.get("HCCL_OP_EXPANSION_MODE")]))
"""
ENGINE = f"""
import json, os, subprocess, sys, dlpatch
def present():
    return {{name: os.environ[name] for name in {NAMES} if name in os.environ}}
before = present()
report = dlpatch.apply(sys.argv[1])
assert all(each["name"] in str(report) for each in report.variables)
print(json.dumps({{each["name"]: each["set_by"] for each in dlpatch.status().variables}}), flush=True)
subprocess.run([sys.executable, "-c", {RANK!r}], check=True)
dlpatch.revert()
assert present() == before
"""


def settings(target, **variables):
    environment = target.environment() | dict.fromkeys(NAMES) | variables
    done = run(*target.command(sys.executable, "-c", ENGINE, target.engine), **environment)
    return [json.loads(line) for line in done.stdout.split(os.linesep) if line.startswith(("{", "["))]


def test_the_defaults_reach_a_rank(target):
    set_by, rank = settings(target)
    assert set(set_by.values()) == {"dlpatch"}
    assert rank == [True, None if target.chip == "310P" else "AIV"]


def test_the_users_values_win(target):
    own = {"PYTORCH_NPU_ALLOC_CONF": "max_split_size_mb:256", "HCCL_OP_EXPANSION_MODE": "HOST"}
    assert settings(target, **own) == [dict.fromkeys(own, "user"), [False, "HOST"]]
