"""What tests run in the engine's process, with the `LLM` as first argument."""

import dataclasses
import importlib
import inspect
import os
import re
from contextlib import contextmanager
from unittest import mock

# The further engines of this process. They are kept, because ending one ends the process groups of all.
_engines = []


def error_of(llm, function, *arguments):
    """Calls another function of this module, and returns the class and the message of its error, or ""."""
    try:
        function(llm, *arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def without(llm, patch, function, *arguments):
    """Calls another function of this module while one patch is switched off."""
    import dlpatch

    dlpatch.revert()
    try:
        with mock.patch.dict(os.environ, DLPATCH_DISABLE=f"vllm.{patch}"):
            dlpatch.apply(engine="vllm")
            try:
                return function(llm, *arguments)
            finally:
                dlpatch.revert()
    finally:
        dlpatch.apply(engine="vllm")


def sample(llm, prompt, options):
    from vllm import SamplingParams

    (output,) = llm.generate([{"prompt_token_ids": prompt}], SamplingParams(**options), use_tqdm=False)
    (answer,) = output.outputs
    rows = [{token: (it.logprob, it.rank) for token, it in row.items()} for row in answer.logprobs or ()]
    return list(answer.token_ids), rows


def prompt_logprobs(llm, prompt, options):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1, prompt_logprobs=0, **options)
    (output,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
    return [row and row[token].logprob for token, row in zip(prompt, output.prompt_logprobs, strict=True)]


def named_logprobs(llm, prompt, named):
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1, prompt_logprob_token_ids=named)
    return llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)[0].prompt_token_id_logprobs


def argument_names(llm):
    from vllm import AsyncEngineArgs

    return {field.name for field in dataclasses.fields(AsyncEngineArgs)}


def notices_about(llm, model, arguments):
    """Returns dlpatch's warnings about the arguments, in a release that has one more."""
    from vllm import EngineArgs

    from dlpatch.env import logger

    later = dataclasses.make_dataclass("Later", [("from_the_future", int, 0)], bases=(EngineArgs,))
    with mock.patch.object(logger, "warning") as warning, _inspecting_models_in_this_process():
        later(model=model, from_the_future=1, **arguments).create_engine_config()
    return [call.args[0] for call in warning.call_args_list]


def call_in_front_end(llm, method, arguments):
    """Stops the call where it would reach the scheduler, because it would leave the shared engine paused."""
    reached = RuntimeError("The call reached the engine.")
    with mock.patch.object(llm.llm_engine.engine_core, method, side_effect=reached):
        getattr(llm.llm_engine, method)(*arguments)


def sample_in_mode(llm, mode, prompt, options):
    # vLLM's own runner tells its sampler at the start, and the frozen one reads the configuration.
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    with _setting(getattr(runner, "sampler", llm.model_config), "logprobs_mode", mode):
        return sample(llm, prompt, options)


def validate(llm, prompt):
    """Checks a request as vLLM does before the engine gets it."""
    from vllm import SamplingParams

    tokens = {"type": "token", "prompt_token_ids": prompt}
    llm.llm_engine.input_processor.process_inputs("request", tokens, SamplingParams(), ("generate",))


def configure(llm, model, arguments):
    """Does what `LLM` does before it starts any worker, and returns the configuration."""
    from vllm import EngineArgs

    with _inspecting_models_in_this_process():
        return EngineArgs(model=model, max_model_len=128, **arguments).create_engine_config()


def block_size_within(llm, limits, model, arguments):
    """Checks and fits a configuration as for a vendor with other limits."""
    from dlpatch.engines.shared import active
    from dlpatch.engines.shared.context import Context
    from dlpatch.engines.vllm import options

    config, context = configure(llm, model, arguments), Context(active.context().vendor, limits)
    options.check_config(config, context)
    options.fit_config(config, context)
    return config.cache_config.block_size


def start_another(model, arguments):
    """Starts another engine in this process."""
    from vllm import LLM
    from vllm.distributed.parallel_state import destroy_model_parallel
    from vllm.model_executor.model_loader import utils

    # The groups of a dense model lack the one for experts. The new worker makes them all again.
    destroy_model_parallel()
    utils._MODEL_ARCH_BY_HASH.clear()
    sizes = {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 128}
    with _inspecting_models_in_this_process():
        _engines.append(LLM(model, num_gpu_blocks_override=16, **sizes | arguments))
    return _engines[-1]


def answer_with(llm, model, arguments, prompt):
    """Starts another engine in this process. Returns its prompt, its greedy answer and its fallbacks."""
    from vllm import SamplingParams

    from dlpatch.kernels import fallbacks
    from tests.engines.vllm_tests.driver import completion

    request = {"prompt_token_ids": prompt}
    with fallbacks.diverted() as reasons:
        engine = start_another(model, arguments)
        params = SamplingParams(temperature=0, max_tokens=6, logprobs=3)
        (output,) = engine.generate([request], params, use_tqdm=False)
    return list(output.prompt_token_ids), completion(output.outputs[0], output), sorted(set(reasons))


def call(llm, target):
    """Returns what the function `module:name` returns."""
    module, _, name = target.partition(":")
    return getattr(importlib.import_module(module), name)()


def existing_settings(llm, settings):
    """Returns those of the settings that this release has."""
    from vllm import SamplingParams, envs
    from vllm.config import MultiModalConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

    config = llm.llm_engine.vllm_config
    roots = {"envs": envs, "sampling_params": SamplingParams(), "attention": AttentionSelectorConfig}

    def exists(setting):
        names = setting.split(".")
        holder = roots[names.pop(0)] if names[0] in roots else config
        for name in names:
            if not hasattr(holder, name):
                return False
            # A text model has no multimodal config.
            holder = MultiModalConfig() if name == "multimodal_config" else getattr(holder, name)
        return True

    return set(filter(exists, settings))


def existing_members(llm, targets):
    """Returns those of the `module:Class.member` that this release has as a field, property or attribute."""

    def exists(target):
        module, owner, name = re.split(r":|\.(?=\w+$)", target)
        found = getattr(importlib.import_module(module), owner, None)
        definition = rf"^    {name}:|^    def {name}\(|self\.{name}\b[^=\n]* = "
        return inspect.isclass(found) and re.search(definition, inspect.getsource(found), re.MULTILINE)

    return set(filter(exists, targets))


def vision_weight_shapes(llm):
    return llm.apply_model(_vision_weight_shapes)[0]


def counters(llm):
    return {m.name: getattr(m, "value", getattr(m, "values", None)) for m in llm.get_metrics()}


def _inspecting_models_in_this_process():
    """vLLM starts a process to inspect each new model class, which costs as much as starting an engine."""
    return mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())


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


def parsers_that_do_not_import(llm):
    from vllm.reasoning import ReasoningParserManager as Reasoning
    from vllm.tool_parsers import ToolParserManager as Tools

    lookups = [(Reasoning.get_reasoning_parser, name) for name in Reasoning.list_registered()]
    lookups += [(Tools.get_tool_parser, name) for name in Tools.list_registered()]
    errors = {name: error_of(llm, lambda _, get=get, name=name: get(name)) for get, name in lookups}
    return {name: error for name, error in errors.items() if error}


def rope_after(llm, model, scaling):
    config = configure(llm, model, {"hf_overrides": {"rope_parameters": scaling}})
    return config.model_config.hf_text_config.rope_parameters
