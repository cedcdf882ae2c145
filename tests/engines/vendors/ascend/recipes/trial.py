"""Checks one recipe's options, or launches it."""

import re
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import httpx

from tests.engines.harness.running.processes import TIMEOUT, EngineError
from tests.engines.vendors.ascend.recipes import judging, scaling
from tests.engines.vendors.ascend.recipes.naming import model_of
from tests.engines.vllm_tests.disaggregation.layerwise_proxy import layerwise_proxy

_ERROR = re.compile(r"\b\w*(?:Error|Exception): .+|(?:Value error,|error:) [^\[\n]+")
_NO_CAUSE = re.compile(
    r"[Ss]ee (the )?(root cause|stack trace)|validation error|CancelledError|ulimit|graph_id="
)
_FALLBACK = re.compile(r"dlpatch: warning: ([\w ]+ runs? [\w ]+):")


def check(launcher, recipe) -> str:
    """Raises `EngineError` unless vLLM and dlpatch accept the command's options."""
    (command, *_) = scaling.servers(scaling.with_tiny_checkpoints(recipe)[0])
    with closing(launcher.start(command, only_checks=True)) as child:
        if child.process.wait():
            raise _failure([child], "The options were refused.")
    return "its options are accepted"


def launch(launcher, recipe) -> str:
    """Returns what was measured, and the fallbacks. Raises `EngineError` or `judging.Wrong`."""
    precision = "int8" if "a8" in model_of(recipe).format else recipe.text("--dtype") or "bfloat16"
    recipe, twin = scaling.with_tiny_checkpoints(recipe)
    sides = [scaling.servers(side) for side in (recipe, scaling.partner(recipe)) if side]
    if recipe.settings(scaling.TRANSFER).get("kv_role") == scaling.PRODUCER:
        sides.reverse()
    urls = [[_url(command) for command in side if "--headless" not in command.flags] for side in sides]
    with ExitStack() as stack:
        children = [
            stack.enter_context(closing(launcher.start(_on_its_devices(command, place))))
            for side in sides
            for place, command in enumerate(side)
        ]
        client = stack.enter_context(httpx.Client(timeout=TIMEOUT, trust_env=False))
        try:
            for url in (url for side in urls for url in side):
                _wait_for(client, url, children)
            if recipe.text("--runner") == "pooling":
                labels = recipe.settings("--hf-overrides").get("classifier_from_token")
                measured = judging.judge_pooling(client, urls[0][0], twin, labels)
            else:
                measured = judging.judge_tokens(twin, _answers(client, recipe, *urls), precision)
        except httpx.HTTPError as error:
            body = error.response.text if isinstance(error, httpx.HTTPStatusError) else repr(error)
            raise _failure(children, f"A request failed: {body}") from None
        return "; ".join(
            [measured, *sorted({op for it in children for op in _FALLBACK.findall(it.output())})]
        )


def _answers(client, recipe, servers, prefill_nodes=()):
    if "Layerwise" in recipe.text(scaling.TRANSFER):
        with layerwise_proxy(prefill_nodes[-1], servers[-1]) as proxy:
            answers = judging.ask_for_tokens(client, [proxy.url])
    else:
        answers = judging.ask_for_tokens(client, servers, prefill_nodes)
    if prefill_nodes:
        judging.require_moved_cache(servers)
    return answers


def _on_its_devices(command, place):
    """Replicas that share this host must not share devices."""
    first = place * command.count(scaling.TP) * command.count(scaling.PP)
    devices = {"ASCEND_RT_VISIBLE_DEVICES": ",".join(map(str, range(first, scaling.MOST_RANKS)))}
    return replace(command, environment=command.environment | devices)


def _url(command):
    return f"http://127.0.0.1:{command.text('--port')}"


def _wait_for(client, url, children):
    deadline = time.monotonic() + TIMEOUT
    while all(child.process.poll() is None for child in children) and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get(f"{url}/health").is_success:
                return
        time.sleep(0.3)
    raise _failure(children, "It did not start.")


def _failure(children, what) -> EngineError:
    """The first line names the cause, and the processes' output follows."""
    output = "\n".join(child.output() for child in children)
    causes = (found for found in _ERROR.findall(output) if not _NO_CAUSE.search(found))
    return EngineError(f"{next(causes, what)}\n{what}\n{output}")
