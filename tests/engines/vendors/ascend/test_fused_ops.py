"""What the simulator counts while the engines run."""

import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import situations
from tests.engines.harness.starts import EAGER, LATENT_MIXTURE, MAIN, ROUNDED, SMOLLM2, Start, on
from tests.engines.vendors.ascend import fused_ops

pytestmark = pytest.mark.simulator


@on([MAIN, EAGER, Start("qwen3"), Start("qwen3_moe"), LATENT_MIXTURE, ROUNDED[0]], smoke=True)
def test_fused_ops_do_the_work(target, engine):
    situations.generate(engine, [text.random_prompt(20, "fused")], [6])
    fused_ops.assert_fused(target, engine, engine.observed.ops())
    fused_ops.assert_graphs_as_asked(target, engine)


@on([SMOLLM2], short=[SMOLLM2])
def test_heads_of_64_stay_on_the_fused_ops(target, engine):
    situations.generate(engine, [text.random_prompt(9, "fallback")], [16])
    fused_ops.assert_fused(target, engine, engine.observed.ops())
