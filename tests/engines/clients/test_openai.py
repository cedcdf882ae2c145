"""The `openai` client with tools, reasoning and streaming, and a Prometheus scrape of the same server."""

import json
import time
import urllib.request

import pytest

from tests.engines.clients import scripted
from tests.engines.harness.protocol import Options

pytestmark = [pytest.mark.clients, pytest.mark.newest]
FLAGS = {
    "vllm": ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"],
    "sglang": ["--tool-call-parser", "qwen", "--reasoning-parser", "qwen3", "--enable-metrics"],
    "lmdeploy": ["--tool-call-parser", "qwen3", "--reasoning-parser", "default"],
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": scripted.TOOL, "parameters": PARAMETERS}}]


@pytest.fixture
def server(target):
    sizes = {"cache_tokens": 4096, "max_length": 1024, "server_arguments": FLAGS[target.engine]}
    return target.shared(target.serve, Options(scripted.scripted_checkpoint(), target.dtypes[0], **sizes))


def chat(server, **fields):
    messages = [{"role": "user", "content": "Does it rain?"}]
    return server.client.chat.completions.create(
        model=server.name, messages=messages, tools=TOOLS, temperature=0, max_tokens=32, **fields
    )


def thought_of(message):
    return message.model_extra.get("reasoning") or message.model_extra.get("reasoning_content") or ""


def test_an_answer_has_its_reasoning_and_its_call(server):
    (choice,) = chat(server).choices
    (call,) = choice.message.tool_calls
    assert thought_of(choice.message) == scripted.THOUGHT and not (choice.message.content or "").strip()
    assert (call.function.name, json.loads(call.function.arguments)) == (scripted.TOOL, scripted.ARGUMENTS)
    assert choice.finish_reason == "tool_calls"


def test_a_stream_has_the_same(server):
    with chat(server, stream=True) as chunks:
        choices = [choice for chunk in chunks for choice in chunk.choices]
    calls = [call.function for choice in choices for call in choice.delta.tool_calls or ()]
    assert "".join(thought_of(choice.delta) for choice in choices) == scripted.THOUGHT
    assert "".join(call.name or "" for call in calls) == scripted.TOOL
    assert json.loads("".join(call.arguments or "" for call in calls)) == scripted.ARGUMENTS
    assert choices[-1].finish_reason == "tool_calls"


def prompt_tokens(server):
    from prometheus_client.parser import text_string_to_metric_families

    with urllib.request.urlopen(f"{server.url}/metrics", timeout=60) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    samples = [sample for family in families for sample in family.samples]
    return sum(each.value for each in samples if each.name == f"{server.driver.engine}:prompt_tokens_total")


def test_a_scrape_counts_the_tokens_of_a_request(server):
    before = prompt_tokens(server)
    expected = before + chat(server).usage.prompt_tokens
    server.child.wait_for(lambda: time.sleep(0.3) or prompt_tokens(server) >= expected, "it was counted", 30)
    assert prompt_tokens(server) == expected
