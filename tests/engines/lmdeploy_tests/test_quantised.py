"""What only lmdeploy's models do with quantised weights. The shared suite has the formats."""

import pytest

pytestmark = pytest.mark.on_host


def test_deepseeks_projections_stay_packed_while_their_rope_rows_move(run_scenario):
    packed = run_scenario("quantised.answers_and_stays_packed", "modelslim_deepseek")
    attention = "model.layers.1.self_attn"
    assert {f"{attention}.q_b_proj", f"{attention}.kv_a_proj_with_mqa"} <= packed


@pytest.mark.long
def test_awq_runs_in_the_dtype_that_is_asked_for(run_scenario):
    run_scenario("quantised.answers_and_stays_packed", "awq", "bfloat16")


@pytest.mark.long
def test_a_vision_model_loads_with_a_float_tower(run_scenario):
    run_scenario("quantised.a_vision_model_loads_with_a_float_tower")
