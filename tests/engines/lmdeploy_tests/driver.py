"""lmdeploy for the shared suite."""

import asyncio
import re
import urllib.request
from dataclasses import replace

from tests.engines.harness.protocol import Completion, Driver, is_before


def before(release):
    return is_before("lmdeploy", release)


# By a key of the support table: the first release that has the feature, and why the older ones do not.
NEWER_FEATURES = {
    "server:presence_penalty": ("0.16", "The server would ignore the field, so dlpatch refuses it."),
    "server:frequency_penalty": ("0.16", "The server would ignore the field, so dlpatch refuses it."),
    "chat:n": ("0.17", "The server would ignore the field, so dlpatch refuses it."),
    **dict.fromkeys(["sleep_mode", "empty_init", "weight_updates"], ("0.17", "dlpatch refuses it.")),
    "kv_connector": ("0.17", "`PytorchEngineConfig` has no such field."),
    **dict.fromkeys(
        ["qwen3_vl", "kimi_k25", "internvl", "gemma3_vision", "glm4v", "qwen3_omni"],
        ("0.17", "dlpatch refuses the tower."),
    ),
    "offline:prompt_logprobs": ("0.18", "`GenerationConfig` has no such field."),
    **dict.fromkeys(
        ["qwen3_next", "qwen3_5", "qwen3_5_vision"], ("0.18", "A backend cannot lay out the states.")
    ),
    **dict.fromkeys(
        ["deepseek_v32", "glm_moe_dsa"], ("0.18", "A backend cannot choose the indexer's cache.")
    ),
}


def pipeline_arguments(settings):
    """The arguments of `pipeline` for plain settings, such as the examples of the support table."""
    from lmdeploy.messages import PytorchEngineConfig, SpeculativeConfig
    from lmdeploy.pytorch.disagg.config import EngineRole, MigrationBackend

    settings, arguments = dict(settings), {}
    for name, enum in (("role", EngineRole), ("migration_backend", MigrationBackend)):
        if name in settings:
            settings[name] = enum[settings[name]]
    if "speculative_config" in settings:
        arguments["speculative_config"] = SpeculativeConfig(**settings.pop("speculative_config"))
    if "trust_remote_code" in settings:
        arguments["trust_remote_code"] = settings.pop("trust_remote_code")
    return arguments | {"backend_config": PytorchEngineConfig(**settings)}


def engine_options(options):
    chosen = {
        "dtype": options.dtype,
        "eager_mode": options.eager or None,
        "enable_prefix_caching": options.prefix_caching or None,
        "max_prefill_token_num": options.chunk_tokens,
        "session_len": options.max_length,
        "max_batch_size": options.max_batch,
        "tp": options.ranks,
        "ep": options.ranks if options.expert_parallel else None,
        "model_format": options.quantization and options.quantization.replace("_tensors", "-tensors"),
        "logprobs_mode": "raw_logprobs",
    }
    return {name: value for name, value in chosen.items() if value is not None}


def generation_config(sampling):
    from lmdeploy import GenerationConfig

    response_format = None
    if sampling.json_schema:
        response_format = {
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": sampling.json_schema},
        }
    elif sampling.regex:
        response_format = {"type": "regex_schema", "regex_schema": sampling.regex}
    greedy = sampling.temperature == 0
    return GenerationConfig(
        max_new_tokens=sampling.max_tokens,
        # Without it lmdeploy drops the repetition penalty too.
        do_sample=True,
        temperature=1.0 if greedy else sampling.temperature,
        top_k=1 if greedy else sampling.top_k or 0,
        top_p=sampling.top_p or 1.0,
        min_p=sampling.min_p or 0.0,
        random_seed=sampling.seed,
        repetition_penalty=sampling.repetition_penalty or 1.0,
        bad_words=sampling.bad_words,
        stop_words=sampling.stop,
        stop_token_ids=sampling.stop_token_ids,
        min_new_tokens=sampling.min_tokens,
        logprobs=sampling.logprobs,
        response_format=response_format,
    )


def async_engine_of(pipeline):
    """Before 0.12 the pipeline is the `AsyncEngine` itself."""
    return getattr(pipeline, "async_engine", pipeline)


def engine_of(pipeline):
    return async_engine_of(pipeline).engine


async def outputs(engine, prompt, config, messages=None):
    """`Pipeline` takes no token ids, so this is the call that it makes for a prompt, or for messages."""
    sessions = getattr(engine, "session_mgr", None)
    session = sessions.get() if sessions else next(engine._session_id)
    token_ids = None if messages else list(prompt)
    arguments = {"messages": messages, "session_id": session, "input_ids": token_ids, "gen_config": config}
    if hasattr(engine, "preprocess"):
        stream = engine.generate(await engine.preprocess(**arguments))
    else:
        stream = engine.generate(**arguments)
    parts = [part async for part in stream]
    if parts[-1].finish_reason not in ("length", "stop"):
        raise RuntimeError(parts[-1].response)
    return parts


async def complete(engine, request):
    sampling = request.sampling
    config = generation_config(sampling)
    parts = await outputs(engine, request.prompt, config)
    prompt_logprobs = None
    if sampling.prompt_logprobs:
        scoring = replace(config, max_new_tokens=0, logprobs=1, logprob_start_len=0)
        rows = (await outputs(engine, request.prompt, scoring))[-1].logprobs
        prompt_logprobs = [row[token] for row, token in zip(rows, request.prompt[1:], strict=True)]
    return completion_of(parts, sampling, prompt_logprobs)


def completion_of(parts, sampling, prompt_logprobs=None):
    return Completion(
        tokens=[int(token) for part in parts for token in part.token_ids or ()],
        text="".join(part.response for part in parts),
        finish_reason=parts[-1].finish_reason,
        logprobs=[dict(row) for part in parts for row in part.logprobs or ()] if sampling.logprobs else None,
        prompt_logprobs=prompt_logprobs,
    )


class Lmdeploy(Driver):
    engine = "lmdeploy"
    absent_in_this_release = {  # noqa: RUF012
        key: why for key, (release, why) in NEWER_FEATURES.items() if before(release)
    }
    server_spelling = {"min_tokens": "min_new_tokens"}  # noqa: RUF012
    least_cache_blocks = 16
    repetition_counts_prompt = before("0.12.2")
    cache_in_use_counts_prefixes = cache_in_use_counts_a_reserve = before("0.18")
    too_long_is_a_finish_reason = before("0.16")
    routed_by_the_model = ("deepseek_v3",) if before("0.12.1") else ()

    def start(self, options):
        from lmdeploy import pipeline

        chosen = engine_options(options)
        if options.cache_tokens:
            chosen |= cache_options(options.cache_tokens)
        return pipeline(options.model, **pipeline_arguments(chosen | options.engine_arguments))

    def generate(self, engine, requests):
        async def complete_all():
            core = async_engine_of(engine)
            return await asyncio.gather(*(complete(core, request) for request in requests))

        answers = asyncio.run_coroutine_threadsafe(complete_all(), engine.internal_thread.loop).result()
        return [[answer] for answer in answers]

    def stop(self, engine):
        engine.close()

    def server_command(self, options, port):
        command = ["lmdeploy", "serve", "api_server", options.model]
        command += ["--server-name", "127.0.0.1", "--server-port", str(port)]
        for name, value in engine_options(options).items():
            command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        if options.cache_tokens:
            command += ["--cache-max-entry-count", "0.02"]  # older releases take no number of blocks
        return [*command, *options.server_arguments]

    def request_body(self, sampling, chat):
        body = {"top_k": 0} | super().request_body(sampling, chat)
        if regex := body.pop("regex", None):
            body["response_format"] = {"type": "regex_schema", "regex_schema": regex}
        return body

    def cache_in_use(self, url):
        with urllib.request.urlopen(f"{url}/metrics", timeout=60) as answer:
            metrics = answer.read().decode()
        return float(re.search(r"^lmdeploy:gpu_cache_usage_perc\S* (\S+)", metrics, re.MULTILINE)[1])


def cache_options(tokens):
    # One block is reserved.
    block_size = 128 if tokens >= 128 * Lmdeploy.least_cache_blocks else 16
    return {"block_size": block_size, "num_gpu_blocks": tokens // block_size + 1}


driver = Lmdeploy()
