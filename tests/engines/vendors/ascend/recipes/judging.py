"""Asks the servers of a recipe as its proxy would, and compares their answers with transformers'.

Each comparison must also fail for another context. Otherwise it would prove nothing about the cache.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dlpatch.verify.tolerance import tolerance_for
from tests.engines.harness import text
from tests.engines.harness.checks import compare, reference
from tests.engines.harness.protocol import Completion
from tests.engines.vllm_tests.disaggregation.nodes import ASK_FOR_CACHE
from tests.engines.vllm_tests.driver import metric

# The longest has several blocks, and more tokens than an indexer chooses.
PROMPTS = [text.random_prompt(length, "recipes") for length in (5, 40, 150, 300)]
OTHER_CONTEXTS = [[*text.random_prompt(len(prompt) - 1, "other"), prompt[-1]] for prompt in PROMPTS]
_GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
_LOGPROBS = {"logprobs": 3, "return_tokens_as_token_ids": True}
# How much of the effect of another context a pooled result may be off.
_POOLED_SHARE = 0.25


class Wrong(Exception):
    """The server answered, and not as transformers does."""


def ask_for_tokens(client, servers, prefill_nodes=()):
    """The first prompt comes alone, so that a replica idles. The rest come at once, and go to all servers."""

    def ask(route, index, prompt, fields):
        if prefill_nodes:
            first = prompt | {"max_tokens": 1, "kv_transfer_params": ASK_FOR_CACHE}
            offer = _post(client, prefill_nodes[index % len(prefill_nodes)] + route, first)
            fields = fields | {"kv_transfer_params": offer["kv_transfer_params"]}
        return _post(client, servers[index % len(servers)] + route, prompt | fields)["choices"][0]

    def complete(index):
        rows = ask("/v1/completions", index, {"prompt": PROMPTS[index]}, _GREEDY | _LOGPROBS)["logprobs"]
        best = [{_id(token): value for token, value in row.items()} for row in rows["top_logprobs"]]
        return Completion([_id(token) for token in rows["tokens"]], "", "length", best)

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        answers = [complete(0), *pool.map(complete, range(1, len(PROMPTS)))]
    # A chat runs the recipe's parsers.
    ask("/v1/chat/completions", 0, {"messages": [{"role": "user", "content": "ba be"}]}, {"max_tokens": 2})
    return answers


def require_moved_cache(decode_nodes):
    if not any(any(metric(url, "vllm:external_prefix_cache_hits_total")) for url in decode_nodes):
        raise Wrong("no cache moved between the nodes")


def judge_tokens(twin, answers, precision) -> str:
    tolerance = tolerance_for(precision, has_experts=any("experts" in name for name in twin.tensor_names))
    tolerance = compare.by_whole_tokens(tolerance, sum(len(answer.tokens) for answer in answers))

    def problem_with(prompts):
        below, errors = [], []
        for prompt, answer in zip(prompts, answers, strict=True):
            expected = twin.logprobs(prompt, answer.tokens)
            below.extend(compare.shortfall(expected, answer.tokens))
            errors.extend(compare.logprob_errors(expected, answer))
        return tolerance.token_problem(below) or tolerance.logprob_problem(errors), np.median(np.abs(errors))

    (problem, error), (is_noticed, control) = problem_with(PROMPTS), problem_with(OTHER_CONTEXTS)
    if problem or not is_noticed:
        raise Wrong(problem or "the comparison cannot tell this context from another")
    return f"median logprob error {error:.3f}, and {control:.2f} for another context"


def judge_pooling(client, server, twin, labels) -> str:
    """A reranker's score is the lead of its second label's logit. Without labels, it is an embedding."""

    def expected(prompt):
        if labels:
            no, yes = (text.token_id(twin.folder, label) for label in labels)
            (row,) = twin.logprobs(prompt, [0])
            return [row[yes] - row[no]]
        last = reference.pooled(twin.folder, prompt)[-1]
        return last / np.linalg.norm(last)

    route, key = ("/classify", "probs") if labels else ("/v1/embeddings", "embedding")
    body = {"input": PROMPTS} | ({"use_activation": False} if labels else {})
    given = np.array([item[key] for item in _post(client, server + route, body)["data"]])
    error, control = (np.linalg.norm(given - [*map(expected, it)]) for it in (PROMPTS, OTHER_CONTEXTS))
    summary = f"pooled error {error:.3f}, and {control:.2f} for another context"
    if not error < _POOLED_SHARE * control:
        raise Wrong(summary)
    return summary


def _post(client, url, body):
    return client.post(url, json=body).raise_for_status().json()


def _id(token):
    return int(token.removeprefix("token_id:"))
