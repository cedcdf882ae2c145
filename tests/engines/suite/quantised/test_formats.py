"""Every format on one rank, and the main ones on two."""

import pytest

from tests.engines.guarantees.machine.starts import beyond_loopback
from tests.engines.harness.models import checkpoint, custom_checkpoint
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.suite.quantised import assert_answers, assert_runs_quantised, on_checkpoints, options_for

# float16 has the closer bounds. These store or convert their scales in another way in bfloat16.
IN_BFLOAT16 = [
    "modelslim_static",
    "modelslim_old",
    "modelslim_deepseek",
    "modelslim_w8a16",
    "compressed_tensors_static",
    "compressed_tensors_packed",
    "gptq_v2",
    "awq_moe",
    "fp8_deepseek",
    "mxfp4_moe",
]


@on_checkpoints(*QUANTISED, *(f"{name}:bfloat16" for name in IN_BFLOAT16), short=["awq_moe"])
def test_answers_follow_the_checkpoints_arithmetic(target, name, family):
    with target.offline(options_for(target, name)) as engine:
        assert_answers(engine, name)
        assert_runs_quantised(target, engine, name)


@pytest.mark.needs("tensor_parallel")
@on_checkpoints("modelslim_moe", short=["modelslim_moe"])
def test_two_ranks_under_apply_stay_on_loopback_and_end_with_their_parent(target, name, family):
    """One cold start covers for `make test`: ModelSlim, `dlpatch.apply`, two ranks, sockets and SIGKILL."""
    with target.offline(options_for(target, name, ranks=2), way_in="apply") as engine:
        assert_answers(engine, name)
        assert_runs_quantised(target, engine, name)
        assert len(engine.observed.ranks()) == 2
        assert beyond_loopback(engine.child.processes()) == set()
        engine.child.process.kill()
        assert engine.child.survivors(seconds=60) == []


@pytest.mark.needs("tensor_parallel")
@on_checkpoints(
    "modelslim_mixed",
    "modelslim_deepseek",
    "compressed_tensors_static",
    "compressed_tensors_packed",
    "gptq_desc_act",
    "awq_moe",
    "fp8_deepseek",
    "mxfp4_moe",
    "smooth_quant",
)
def test_two_ranks_split_scales_and_groups_and_add_a_bias_once(target, name, family):
    with target.offline(options_for(target, name, ranks=2)) as engine:
        assert_answers(engine, name)
        assert_runs_quantised(target, engine, name)
        assert len(engine.observed.ranks()) == 2


@pytest.mark.needs("expert_parallel")
@on_checkpoints("modelslim_deepseek", "gptq_v2")
def test_two_ranks_each_hold_half_of_the_experts(target, name, family):
    with target.offline(options_for(target, name, ranks=2, expert_parallel=True)) as engine:
        assert_answers(engine, name)
        assert_runs_quantised(target, engine, name)
        shares = {
            tuple(op["experts"]) for op in engine.observed.read("ops") if op["name"] == "quantised_experts"
        }
    count = max(share[-1] for share in shares) + 1
    assert shares == {tuple(range(count // 2)), tuple(range(count // 2, count))}


@on_checkpoints("gptq_int8")
def test_mixtral_loads_under_the_names_that_gptqmodel_saves(target, name, family):
    config, weights, *files = QUANTISED[name]()
    newer = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    renamed = {".".join(newer.get(it, it) for it in key.split(".")): value for key, value in weights.items()}
    model = custom_checkpoint("newer names", config, renamed, *files)
    with target.offline(options_for(target, name, model)) as engine:
        engine.model = checkpoint(name)
        assert_answers(engine, name)
