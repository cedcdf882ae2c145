"""The measure of recipes reads, scales and groups commands. The commands here are made up."""

from dataclasses import replace
from textwrap import dedent

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.vendors.ascend.recipes import scaling
from tests.engines.vendors.ascend.recipes.checkpoints import checkpoints
from tests.engines.vendors.ascend.recipes.naming import Model
from tests.engines.vendors.ascend.recipes.reading import read_recipes
from tests.engines.vllm_tests.groups import test_deepseek_v4

pytestmark = pytest.mark.newest
PAGE = """
    ```shell
    export HCCL_BUFFSIZE=200
    export HCCL_IF_IP=$local_ip
    MODEL=/weights/GLM-5-w4a8
    vllm serve "$MODEL" --port $2 \\
        --data-parallel-size $3 --data-parallel-rank $4 -tp $7 --max_model_len=200000 \\
        --speculative-config '{"method": "deepseek_mtp",
                               "num_speculative_tokens": 3}' > log 2>&1 &
    echo done
    ```

    Then `vllm serve` runs: `python launch_online_dp.py --dp-size 32 --tp-size 4`
"""
NODES = """
    deployment:
      - server_cmd: >
          vllm serve Qwen3-32B -dp 4 --data-parallel-size-local 2 --data-parallel-start-rank 0
      - server_cmd: >
          vllm serve Qwen3-32B -dp 4 --data-parallel-size-local 2 --data-parallel-start-rank 2 --headless
"""


@pytest.fixture(params=["\n", "\r\n"])
def recipes(request, tmp_path):
    for name, text in {"docs/source/tutorials/a.md": PAGE, "tests/e2e/weekly/b.yaml": dedent(NODES)}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text, newline=request.param)
    (tmp_path / "tests/e2e/nightly").mkdir()
    return read_recipes(tmp_path)


def test_a_page_gives_its_command_with_the_launchers_sizes(recipes):
    recipe = recipes[0]
    assert recipe.model == "/weights/GLM-5-w4a8"
    assert [recipe.count(flag) for flag in (scaling.DP, scaling.TP, "--max-model-len")] == [32, 4, 200000]
    assert recipe.settings(scaling.SPECULATION) == {"method": "deepseek_mtp", "num_speculative_tokens": 3}


def test_scaling_keeps_the_other_flags_and_starts_the_replicas_apart(recipes):
    recipe = scaling.scaled(recipes[0])
    assert scaling.group_of(recipe) == "GlmMoeDsaForCausalLM w4a8, mtp"
    assert recipe.environment == {"HCCL_BUFFSIZE": "200"}
    assert recipe.flags[scaling.SPECULATION] == recipes[0].flags[scaling.SPECULATION]
    places = [
        [it.count(flag) for flag in (scaling.TP, scaling.DP, scaling.RANK)] for it in scaling.servers(recipe)
    ]
    assert places == [[2, 2, 0], [2, 2, 1]]


def test_the_nodes_of_a_deployment_are_one_recipe(recipes):
    assert len(recipes) == 3 and scaling.distinct(recipes) == recipes[:2]
    first, second = scaling.servers(scaling.scaled(recipes[2]))
    assert (
        "--headless" not in first.flags and "--headless" in second.flags and second.count(scaling.START) == 1
    )


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a checkout of vllm-ascend"):
        read_recipes(tmp_path)


@pytest.mark.long
def test_modelslims_deepseek_v4_keeps_the_bias_of_its_router(target):
    served, twin = checkpoints(Model("DeepseekV4ForCausalLM", "w8a8"), has_mtp=False, overrides="{}")
    with target.offline(replace(test_deepseek_v4.options(target), model=served, dtype="bfloat16")) as engine:
        answers = situations.answer(engine, test_deepseek_v4.PROMPTS, [6] * 3, 3)
    compare.assert_all_greedy(twin.folder, answers, "int8")
