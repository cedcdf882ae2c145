"""What tests run in the engine's process, with the `LLM` as first argument."""

from contextlib import contextmanager


def sample(llm, prompt, options):
    from vllm import SamplingParams

    (output,) = llm.generate([{"prompt_token_ids": prompt}], SamplingParams(**options), use_tqdm=False)
    (answer,) = output.outputs
    rows = [{token: (it.logprob, it.rank) for token, it in row.items()} for row in answer.logprobs or ()]
    return list(answer.token_ids), rows


def sample_in_mode(llm, mode, prompt, options):
    with _setting(llm.llm_engine.vllm_config.model_config, "logprobs_mode", mode):
        return sample(llm, prompt, options)


def configure(llm, model, arguments):
    """What `LLM` does before it starts any worker."""
    from vllm import EngineArgs

    EngineArgs(model=model, max_model_len=128, **arguments).create_engine_config()


def load(llm, model):
    """Builds another model on this engine's device, as the runner does."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config

    from dlpatch.engines.vllm.runner.runner import Runner

    config = EngineArgs(model=model, max_model_len=128).create_engine_config()
    with set_current_vllm_config(config):
        Runner(config)


def model_class(llm):
    return llm.apply_model(_class_name)[0]


def vision_weight_shapes(llm):
    return llm.apply_model(_vision_weight_shapes)[0]


def counters(llm):
    return {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}


def _class_name(model):
    return type(model).__name__


def _vision_weight_shapes(model):
    attention = model.visual.blocks[0].attn
    return tuple(attention.qkv.weight.shape), tuple(attention.proj.weight.shape)


@contextmanager
def _setting(holder, name, value):
    before = getattr(holder, name)
    setattr(holder, name, value)
    try:
        yield
    finally:
        setattr(holder, name, before)
