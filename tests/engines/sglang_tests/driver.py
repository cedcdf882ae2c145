"""SGLang for the shared suite."""

import json
import urllib.request

from tests.engines.harness.protocol import Completion, Driver, is_before
from tests.engines.sglang_tests.towers.publishers import as_published

_SPELLING = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}


def server_arguments(options):
    arguments = {
        "model_path": options.model,
        "dtype": options.dtype,
        "disable_decode_cuda_graph": options.eager or None,
        "disable_radix_cache": options.prefix_caching is False or None,
        "chunked_prefill_size": options.chunk_tokens,
        "max_total_tokens": options.cache_tokens,
        "context_length": options.max_length,
        "max_running_requests": options.max_batch,
        "tp_size": options.ranks,
        "ep_size": options.ranks if options.expert_parallel else None,
        # SGLang reserves room for whole answers, and would never preempt.
        "schedule_conservativeness": 0.01 if options.cache_tokens else None,
    }
    if options.engine_arguments.get("enable_multimodal"):
        arguments |= as_published(options.model)
    return {name: value for name, value in arguments.items() if value is not None}


def sampling_params(sampling):
    given = sampling.given()
    for name in ("logprobs", "prompt_logprobs"):
        given.pop(name, None)
    if sampling.json_schema:
        given["json_schema"] = json.dumps(sampling.json_schema)
    if sampling.logit_bias:
        given["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    return {_SPELLING.get(name, name): value for name, value in given.items()}


def completion_of(result, sampling):
    meta = result["meta_info"]
    logprobs = prompt_logprobs = None
    if sampling.logprobs:
        steps = zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
        logprobs = [{token: value for value, token, _ in [chosen, *best]} for chosen, best in steps]
    if sampling.prompt_logprobs:
        prompt_logprobs = [value for value, _, _ in meta["input_token_logprobs"][1:]]
    reason = meta["finish_reason"]
    if reason["type"] == "abort":
        raise RuntimeError(reason["message"])
    return Completion(list(result["output_ids"]), result["text"], reason["type"], logprobs, prompt_logprobs)


class SglangDriver(Driver):
    engine = "sglang"
    absent_in_this_release = (
        {"watermarking": "SGLang has it from 0.5.22 on."} if is_before("sglang", "0.5.22") else {}
    ) | ({"lora": "dlpatch refuses it before 0.5.23."} if is_before("sglang", "0.5.23") else {})
    repetition_counts_prompt = False
    imports_unpatched = not is_before("sglang", "1")

    def start(self, options):
        import sglang

        return sglang.Engine(**server_arguments(options), **options.engine_arguments)

    def generate(self, engine, requests):
        import asyncio

        async def answer(request):
            sampling = request.sampling
            results = await engine.async_generate(
                input_ids=request.prompt,
                sampling_params=sampling_params(sampling),
                return_logprob=bool(sampling.logprobs or sampling.prompt_logprobs),
                top_logprobs_num=sampling.logprobs or 0,
                logprob_start_len=0 if sampling.prompt_logprobs else -1,
            )
            return [
                completion_of(result, sampling)
                for result in (results if isinstance(results, list) else [results])
            ]

        async def answer_all():
            return await asyncio.gather(*map(answer, requests))

        return engine.loop.run_until_complete(answer_all())

    def stop(self, engine):
        engine.shutdown()

    def server_command(self, options, port):
        command = ["python", "-m", "sglang.launch_server", "--host", "127.0.0.1", "--port", str(port)]
        for name, value in server_arguments(options).items():
            command += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
        return [*command, *options.server_arguments]

    def cache_in_use(self, url):
        with urllib.request.urlopen(f"{url}/v1/loads", timeout=60) as answer:
            return sum(rank["num_used_tokens"] for rank in json.load(answer)["loads"])


driver = SglangDriver()
