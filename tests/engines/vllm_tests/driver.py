"""How the shared suite starts vLLM and speaks to it."""

import json
import re
import urllib.request
from importlib.metadata import version
from pathlib import Path
from types import MappingProxyType

from tests.engines.harness.protocol import Completion, Driver, is_before
from tests.engines.harness.storage import cache_folder

RESERVED_BLOCKS = 1


class VllmDriver(Driver):
    engine = "vllm"
    refused_dtypes = MappingProxyType(dict.fromkeys(["gemma3", "gemma3_vision"], "float16"))
    absent_in_this_release = (
        {"completions:bad_words": "It has no such field."} if is_before("vllm", "0.26") else {}
    )

    def start(self, options):
        from vllm import LLM

        from dlpatch.engines.shared import active

        block_size = active.context().limits.block_size(16)
        sized = {"block_size": block_size} if options.cache_tokens else {}
        return LLM(options.model, **arguments(options, block_size) | sized | options.engine_arguments)

    def generate(self, engine, requests):
        prompts = [{"prompt_token_ids": request.prompt} for request in requests]
        outputs = engine.generate(prompts, [parameters(r.sampling) for r in requests], use_tqdm=False)
        return [[completion(answer, output) for answer in output.outputs] for output in outputs]

    def stop(self, engine):
        engine.llm_engine.engine_core.shutdown()

    def server_command(self, options, port):
        command = ["vllm", "serve", options.model, "--host", "127.0.0.1", "--port", str(port)]
        # The default blocks may be larger, which only makes a server's cache roomier.
        for name, value in arguments(options, block_size=16).items():
            flag = name.replace("_", "-")
            is_switch = isinstance(value, bool)
            command += [f"--{'' if value else 'no-'}{flag}"] if is_switch else [f"--{flag}", str(value)]
        return [*command, *options.server_arguments]

    def cache_in_use(self, url):
        return sum(metric(url, "vllm:kv_cache_usage_perc")) + sum(metric(url, "vllm:num_requests_running"))

    def environment(self, options):
        # vLLM notes there what it learnt of each model class, which saves a process at later starts.
        cache = {"VLLM_CACHE_ROOT": str(cache_folder() / f"vllm-{version('vllm')}")}
        return cache | (
            {"VLLM_WORKER_MULTIPROC_METHOD": options.start_method} if options.start_method else {}
        )

    def request_body(self, sampling, chat):
        body = super().request_body(sampling, chat)
        if regex := body.pop("regex", None):
            body["structured_outputs"] = {"regex": regex}
        return body


def arguments(options, block_size):
    given = {
        "dtype": options.dtype,
        "enforce_eager": options.eager or None,
        "enable_prefix_caching": options.prefix_caching,
        "max_num_batched_tokens": options.chunk_tokens,
        "max_model_len": options.max_length,
        "max_num_seqs": options.max_batch,
        "tensor_parallel_size": options.ranks if options.ranks > 1 else None,
        "enable_expert_parallel": options.expert_parallel or None,
    }
    if options.cache_tokens:
        given["num_gpu_blocks_override"] = options.cache_tokens // block_size + RESERVED_BLOCKS
        given["num_gpu_blocks_override"] += blocks_of_further_groups(options.model, block_size)
    return {name: value for name, value in given.items() if value is not None}


def blocks_of_further_groups(model, block_size):
    """Returns room for the windows or the states of a sequence, which take blocks of their own."""
    file = Path(model, "config.json")
    config = json.loads(file.read_text()) if file.is_file() else {}
    fields = {name: value for name, value in (config.get("text_config") or config).items() if value}
    kinds = set(map(str, fields.get("layer_types", ())))
    has_states = re.search("mamba|linear_(att|conv|key)|conv_|state_size", " ".join([*fields, *kinds]))
    has_windows = ("sliding_attention" in kinds and len(kinds) > 1) or "compress_rates" in fields
    return (
        0 if is_before("vllm", "0.35") else 12 * bool(has_states) + 7 * (3 + 160 // block_size) * has_windows
    )


def parameters(sampling):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    given = sampling.given()
    schema, regex = given.pop("json_schema", None), given.pop("regex", None)
    if schema or regex:
        given["structured_outputs"] = StructuredOutputsParams(json=schema and json.dumps(schema), regex=regex)
    return SamplingParams(**given)


def completion(answer, output):
    def plain(row):
        return {token: entry.logprob for token, entry in row.items()}

    rows = list(zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False))[1:]
    return Completion(
        tokens=list(answer.token_ids),
        text=answer.text,
        finish_reason=answer.finish_reason,
        logprobs=answer.logprobs and [plain(row) for row in answer.logprobs],
        prompt_logprobs=[row[token].logprob for token, row in rows] or None,
    )


def metric(url, name):
    """Its value for each set of labels."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/metrics") as answer:
        values = re.findall(rf"^{name}{{.*}} (\S+)$", answer.read().decode(), re.MULTILINE)
    assert values, f"the server has no metric {name}"
    return [float(value) for value in values]


driver = VllmDriver()
