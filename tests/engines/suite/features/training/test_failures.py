"""An update that fails or lacks tensors says so, and no request is answered with what it has left."""

import pytest

from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.suite.features.training import PROMPTS, edited, options_for, roll_out, spelling, trained

pytestmark = [pytest.mark.long, pytest.mark.needs("sleep_mode"), pytest.mark.engine("sglang", "lmdeploy")]
TENSOR = "model.layers.1.self_attn.k_proj.weight"


def test_the_engine_waits_for_whole_weights(target):
    calls, options = spelling(target), options_for(target, "qwen3", target.dtypes[0])
    new = trained(options.model)
    lacking = edited(new, "lacking", lambda tensors: {k: x for k, x in tensors.items() if k != TENSOR})
    narrow = edited(new, "narrow", lambda tensors: tensors | {TENSOR: tensors[TENSOR][:, :3].clone()})
    with target.offline(options) as engine:
        roll_out(engine, options.model)
        with pytest.raises(EngineError, match="may have changed a part of the weights"):
            engine.run(calls.update, narrow)
        with pytest.raises(EngineError, match="may have changed a part of the weights"):
            engine.complete(PROMPTS[1], Sampling(2))
        engine.run(calls.update, new)
        roll_out(engine, new)

        engine.run(calls.sleep, 2)
        with pytest.raises(EngineError, match="weights are released"):
            engine.run(calls.update, new)
        engine.run(calls.wake, None)
        with pytest.raises(EngineError, match=r"no values: model\.layers\.1\.self_attn\.qkv_proj\.weight\."):
            engine.run(calls.update, lacking)
        with pytest.raises(EngineError, match="have no values"):
            engine.complete(PROMPTS[1], Sampling(2))
        engine.run(calls.update, options.model)
        roll_out(engine, options.model)
