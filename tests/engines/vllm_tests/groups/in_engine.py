"""What these tests run in the engine's process, with the `LLM` as first argument."""

from tests.engines.vllm_tests.in_engine import start_another


def cancel_midway(llm, prompts, steps):
    """Starts the prompts, and cancels them while their slots hold states."""
    from vllm import SamplingParams

    engine, names = llm.llm_engine, [f"cancelled {index}" for index in range(len(prompts))]
    for name, prompt in zip(names, prompts, strict=True):
        engine.add_request(
            name, {"prompt_token_ids": prompt}, SamplingParams(max_tokens=100, ignore_eos=True)
        )
    for _ in range(steps):
        engine.step()
    engine.abort_request(names)


def spoil_states(worker):
    """Fills every state with NaN, as a failed request may leave it."""
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        for state in layer.kv_cache if hasattr(layer, "dlpatch_states") else ():
            state.fill_(float("nan"))


def spoil_and_forget(llm):
    import torch

    assert llm.reset_prefix_cache()
    with torch.inference_mode():
        llm.collective_rpc(spoil_states)


def most_blocks_held(llm, prompt, count):
    """Returns the most blocks that each group holds at once, while one request decodes."""
    from vllm import SamplingParams

    engine = llm.llm_engine
    engine.add_request(
        "long", {"prompt_token_ids": prompt}, SamplingParams(max_tokens=count, ignore_eos=True)
    )
    managers = engine.engine_core.engine_core.scheduler.kv_cache_manager.coordinator.single_type_managers
    most = dict.fromkeys((type(manager).__name__ for manager in managers), 0)
    while engine.has_unfinished_requests():
        engine.step()
        for manager in managers:
            held = sum(not block.is_null for blocks in manager.req_to_blocks.values() for block in blocks)
            most[type(manager).__name__] = max(most[type(manager).__name__], held * manager.block_size)
    return most


def start_and_answer(llm, model):
    start_another(model, {"enable_prefix_caching": True}).generate("a b", use_tqdm=False)
