"""SGLang's own calls around sleep and new weights."""

import asyncio

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.sglang_tests.driver import completion_of, sampling_params
from tests.engines.sglang_tests.training import call
from tests.engines.suite.features.training import PROMPTS, edited, options_for, roll_out, trained

pytestmark = pytest.mark.long
TENSOR = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture
def engine(target):
    return target.shared(target.offline, options_for(target, "deepseek_v3", target.dtypes[0], level=1))


@pytest.mark.parametrize("tag", ["weights", "kv_cache", "cuda_graph"])
def test_each_tag_alone_and_twice(engine, tag):
    roll_out(engine, engine.model)
    for _ in range(2):
        engine.run(call, "release_memory_occupation", [tag])
    if tag == "cuda_graph":
        roll_out(engine, engine.model)
    else:
        with pytest.raises(EngineError, match=rf"asleep.*\['{tag}'\]"):
            engine.complete(PROMPTS[1], Sampling(2))
    if tag == "weights":
        assert engine.run(call, "get_weights_by_name", TENSOR) is None
    for _ in range(2):
        engine.run(call, "resume_memory_occupation", [tag])
    roll_out(engine, engine.model)


def test_an_unknown_tag_is_refused(engine):
    with pytest.raises(EngineError, match=r"No memory has the tags \['weight'\]"):
        engine.run(call, "release_memory_occupation", ["weight"])


def test_a_checkpoint_replaces_all_weights_or_none(engine, tmp_path):
    new = trained(engine.model)
    lacking = edited(new, "lacking o", lambda tensors: {k: x for k, x in tensors.items() if k != TENSOR})
    for folder, words in ((lacking, f"no values for these parameters: {TENSOR}"), (str(tmp_path), "")):
        succeeded, message, _ = engine.run(call, "update_weights_from_disk", folder)
        assert not succeeded and words in message, message
        roll_out(engine, engine.model)
    for folder in (new, engine.model):
        assert engine.run(call, "update_weights_from_disk", folder)[0]
        roll_out(engine, folder)


def sleep_during_a_request(engine, prompt, sampling):
    from sglang.srt.managers import io_struct

    manager = engine.tokenizer_manager

    async def run():
        stream = await engine.async_generate(
            input_ids=prompt, sampling_params=sampling_params(sampling), stream=True
        )
        await anext(stream)
        await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="in_place"))
        with pytest.raises(RuntimeError, match=r"still running|only when server is idle"):
            await manager.release_memory_occupation(io_struct.ReleaseMemoryOccupationReqInput())
        await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
        await manager.release_memory_occupation(io_struct.ReleaseMemoryOccupationReqInput())
        # This comes too early, and must wait for the memory.
        await manager.continue_generation(io_struct.ContinueGenerationReqInput())
        await asyncio.sleep(1)
        await manager.resume_memory_occupation(io_struct.ResumeMemoryOccupationReqInput())
        return [part async for part in stream][-1]

    return completion_of(engine.loop.run_until_complete(run()), sampling)


def test_a_paused_request_outlasts_a_sleep(engine):
    answer = engine.run(sleep_during_a_request, PROMPTS[1], Sampling(150))
    assert len(answer.tokens) == 150
    compare.assert_all_greedy(engine.model, [(PROMPTS[1], answer)], engine.dtype)
