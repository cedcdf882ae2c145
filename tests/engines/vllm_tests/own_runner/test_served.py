"""The same features through the server, with speculation on and the model in two stages."""

import base64
import io
import json
import urllib.request
from copy import copy
from dataclasses import replace
from pathlib import Path

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.storage import cache_folder
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests.driver import metric
from tests.engines.vllm_tests.own_runner import models
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.34")]
PROMPT = random_prompt(40, "served")
TRACES = cache_folder() / "traces" / "served"


def post(server, route, **body):
    request = urllib.request.Request(
        server.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer) if "json" in answer.headers.get("Content-Type", "") else None


@pytest.fixture
def server(target):
    flags = [
        "--speculative-config",
        json.dumps(models.speculation("eagle3", 2)),
        "--pipeline-parallel-size",
        "2",
    ]
    flags += [
        "--enable-lora",
        "--enable-sleep-mode",
        "--enable-prompt-embeds",
        "--max-cudagraph-capture-size",
        "8",
    ]
    flags += ["--profiler-config", json.dumps({"profiler": "torch", "torch_profiler_dir": str(TRACES)})]
    flags += ["--logits-processors", f"{__package__}.processors:Ban", "--additional-config", '{"other": 1}']
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
    options = small(target, "qwen3", server_arguments=flags, environment=variables)
    return target.shared(target.serve, replace(options, model=models.predictable()))


def check(server, adapter=None):
    named = copy(server)
    named.model, named.name = adapter or server.model, adapter or server.name
    (answer,) = named.endpoint("completions").complete(PROMPT, Sampling(20, logprobs=3))
    compare.assert_greedy(named.model, PROMPT, answer, server.dtype)
    return answer


def test_drafts_are_accepted_and_only_unused_flags_are_reported(server):
    check(server)
    assert sum(metric(server.url, "vllm:spec_decode_num_accepted_tokens_total")) > 3
    notices = [line for line in server.child.output().splitlines() if " here" in line and "dlpatch" in line]
    assert (
        len(notices) == 2 and "`max_cudagraph_capture_size` has" in notices[0] and "`other` has" in notices[1]
    )


def test_adapters_are_loaded_and_unloaded_while_serving(server):
    for rank in (8, 4):
        adapter = models.adapter(server.model, rank)
        post(server, "/v1/load_lora_adapter", lora_name=adapter, lora_path=adapter)
        check(server, adapter)
        post(server, "/v1/unload_lora_adapter", lora_name=adapter)
        with pytest.raises(EngineError, match="does not exist"):
            check(server, adapter)
    check(server)


def test_embeddings_and_a_logits_processor(server):
    import torch
    from safetensors.torch import load_file

    plain, saved = check(server), io.BytesIO()
    torch.save(load_file(Path(server.model, "model.safetensors"))["model.embed_tokens.weight"][PROMPT], saved)
    body = {"model": server.model, "max_tokens": 20, "temperature": 0, "return_token_ids": True}
    (embedded,) = post(
        server, "/v1/completions", prompt_embeds=base64.b64encode(saved.getvalue()).decode(), **body
    )["choices"]
    compare.assert_greedy(
        server.model, PROMPT, replace(plain, tokens=embedded["token_ids"], logprobs=None), server.dtype
    )
    (banned,) = post(
        server, "/v1/completions", prompt=PROMPT, vllm_xargs={"banned": plain.tokens[2]}, **body
    )["choices"]
    assert plain.tokens[2] not in banned["token_ids"]


def test_sleep_and_the_profiler(server):
    before = set(TRACES.glob("*.pt.trace.json*"))
    post(server, "/sleep?level=1")
    post(server, "/wake_up")
    post(server, "/start_profile")
    check(server)
    post(server, "/stop_profile")
    written = set(TRACES.glob("*.pt.trace.json*")) - before
    assert len(written) >= 2
    for path in written:
        path.unlink()
