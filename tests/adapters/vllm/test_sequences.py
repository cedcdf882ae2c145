"""The runner's sequences follow what the scheduler sends."""

from types import SimpleNamespace

import pytest

from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.lean.sequences import Sequences


def new_request(name, prompt, blocks, num_cached_tokens=0, seed=None, resumed_tokens=None):
    return SimpleNamespace(
        req_id=name,
        prompt_token_ids=prompt,
        prefill_token_ids=resumed_tokens,
        sampling_params=SimpleNamespace(seed=seed),
        block_ids=(blocks,),
        num_computed_tokens=num_cached_tokens,
        mm_features=[],
    )


def step(counts, new=(), running=None, drafts=None, finished=(), **cached_fields):
    """A scheduler's output. `running` has the number of cached tokens and the new blocks of each request."""
    running = running or {}
    cached = SimpleNamespace(
        req_ids=list(running),
        num_computed_tokens=[count for count, _ in running.values()],
        new_block_ids=[(blocks,) if blocks else None for _, blocks in running.values()],
        **cached_fields,
    )
    return SimpleNamespace(
        scheduled_new_reqs=new,
        scheduled_cached_reqs=cached,
        num_scheduled_tokens=counts,
        scheduled_spec_decode_tokens=drafts or {},
        finished_req_ids=finished,
    )


def test_a_prompt_is_sampled_only_after_its_last_chunk():
    sequences = Sequences("seed")
    (first,) = sequences.update(step({"a": 3}, [new_request("a", [10, 11, 12, 13, 14], [7])]))
    assert (first.tokens, first.num_samples) == ([10, 11, 12], 0)
    (last,) = sequences.update(step({"a": 2}, running={"a": (3, [4])}))
    assert (last.num_cached_tokens, last.tokens, last.kv_len, last.num_samples) == (3, [13, 14], 5, 1)
    assert last.sequence.block_table.tolist() == [7, 4]


def test_rows_follow_the_order_of_the_step_and_skip_a_prefix_hit():
    new = [new_request("a", [1, 2, 3], [1]), new_request("b", [4, 5, 6, 7], [2], num_cached_tokens=2)]
    requests = Sequences("seed").update(step({"b": 2, "a": 3}, new))
    assert [(r.sequence.id, r.tokens, list(r.rows)) for r in requests] == [
        ("b", [6, 7], [0, 1]),
        ("a", [1, 2, 3], [2, 3, 4]),
    ]


def test_drafts_follow_the_last_token_and_their_padding_is_a_valid_token():
    sequences = Sequences("seed")
    (request,) = sequences.update(step({"a": 2}, [new_request("a", [1, 2], [1])]))
    request.sequence.tokens.append(9)
    (request,) = sequences.update(step({"a": 3}, running={"a": (2, [])}, drafts={"a": [5, -1]}))
    assert (request.tokens, request.drafts, request.num_samples) == ([9, 5, 0], [5, -1], 3)


def test_a_request_that_resumes_as_a_running_one_loses_its_old_blocks(monkeypatch):
    monkeypatch.setattr(compat.RESUMED_REQUESTS, "exists", True)  # as in older releases
    sequences = Sequences("seed")
    sequences.update(step({"a": 2}, [new_request("a", [1, 2], [1, 2])], resumed_req_ids=set()))
    (request,) = sequences.update(step({"a": 2}, running={"a": (0, [8])}, resumed_req_ids={"a"}))
    assert request.sequence.block_table.tolist() == [8]


def test_a_request_that_resumes_as_a_new_one_keeps_its_output_apart_from_its_prompt():
    resumed = new_request("a", [1, 2], [3], resumed_tokens=[1, 2, 8, 9])
    (request,) = Sequences("seed").update(step({"a": 4}, [resumed]))
    assert (request.tokens, request.sequence.prompt_length) == ([1, 2, 8, 9], 2)


def test_a_finished_request_is_forgotten():
    sequences = Sequences("seed")
    sequences.update(step({"a": 1}, [new_request("a", [1], [1])]))
    assert sequences.update(step({}, finished={"a", "never scheduled"})) == []
    with pytest.raises(KeyError):
        sequences.update(step({"a": 1}, running={"a": (1, [])}))


def test_ranks_agree_on_seeds_and_a_users_seed_is_kept():
    def seeds(engine_seed):
        new = [new_request("a", [1], [1]), new_request("b", [1], [2]), new_request("c", [1], [3], seed=0)]
        return [r.sequence.seed for r in Sequences(engine_seed).update(step(dict.fromkeys("abc", 1), new))]

    first, second, given = seeds("0/0")
    assert first != second and given == 0
    assert seeds("0/0") == [first, second, 0] != seeds("0/1")
