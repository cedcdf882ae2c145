"""Each function calls vLLM's launchers on a generated step, and returns all that they have decided."""

import inspect
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from dlpatch.engines.vllm.stand_ins.step import known
from tests.engines.harness.protocol import is_before
from tests.engines.vllm_tests.stand_ins.steps import BLOCK, CONTEXT, DRAFTS, MAX_TOKENS, SLOTS, ints

HOST = torch.device("cpu")
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def runner(module):
    return import_module(f"vllm.v1.worker.gpu.{module}")


def buffers():
    return runner("input_batch").InputBuffers(SLOTS, MAX_TOKENS, HOST)


def of_this_release(function, **arguments):
    """Calls it with those of the arguments that it has."""
    return function(
        **{name: arguments[name] for name in inspect.signature(function).parameters if name in arguments}
    )


@case
def block_tables(s):
    results = []
    for sizes, reach in (([BLOCK], [0]), ([BLOCK, 2 * BLOCK], [11, 0])):
        widths = [CONTEXT // size for size in sizes]
        tables = runner("block_table").BlockTables(
            sizes, SLOTS, MAX_TOKENS, widths, HOST, sliding_window_reach=reach
        )
        for overwrite in (True, False):
            for state in s.states_np:
                blocks = [s.random.integers(1, 999, width // 2).tolist() for width in widths]
                tables.append_block_ids(int(state), blocks, overwrite)
            tables.apply_staged_writes()
        results += [
            x.clone()
            for x in tables.gather_block_tables(s.states, s.count + 1, num_computed_tokens=s.computed)
        ]
        idle = s.states.masked_fill(torch.arange(s.count) == 1, -1)
        for states, padding in ((s.states, 0), (idle, 0), (s.states, 3)):
            positions = torch.cat((s.positions, torch.zeros(padding, dtype=torch.long)))
            # Only a drafter has idle rows, and the runner calls none of its passes a decode.
            with mock.patch.object(known, "is_decode", known.is_decode and states is not idle):
                slots = tables.compute_slot_mappings(states, s.query_starts, positions, len(positions))
            results.append(slots.clone())
    return results


def shards(s):
    results, sizes = [], [BLOCK, 2 * BLOCK]
    for ranks, rank, run in ((2, 1, 1), (3, 1, 2)):
        widths = [CONTEXT // size for size in sizes]
        shared = {"cp_size": ranks, "cp_rank": rank, "cp_interleave": run, "dcp_sharded": [True, False]}
        tables = runner("block_table").BlockTables(sizes, SLOTS, MAX_TOKENS, widths, HOST, **shared)
        for state in s.states_np:
            tables.append_block_ids(int(state), [s.random.integers(1, 999, n).tolist() for n in widths], True)
        tables.apply_staged_writes()
        slots = tables.compute_slot_mappings(s.states, s.query_starts, s.positions, len(s.positions))
        lengths = buffers().dcp_local_seq_lens.fill_(5)
        own = runner("cp_utils").prepare_dcp_local_seq_lens(
            lengths, s.seq_lens, s.count, ranks, rank, run, num_reqs_padded=s.count
        )
        results += [slots, lengths, own]
    return results


if not is_before("vllm", "0.36"):
    case(shards)


@case
def inputs(s):
    launchers, into = runner("input_batch"), buffers()
    launchers.prepare_prefill_inputs(
        into.input_ids, s.next_tokens, s.states, s.query_starts, s.all_tokens, s.prefill_len, s.computed
    )
    launchers.prepare_pos_seq_lens(
        s.states, s.query_starts, s.computed, into.positions, into.seq_lens.fill_(5)
    )
    rows = launchers.combine_sampled_and_draft_tokens(
        into.input_ids,
        s.states,
        s.last_sampled,
        s.query_starts,
        s.seq_lens,
        s.prefill_len,
        s.draft_tokens,
        s.logit_starts,
        s.num_logits,
    )
    expanded = launchers.expand_idx_mapping(s.states, s.num_logits, s.logit_starts, DRAFTS + 1)
    return [into.input_ids, into.positions, into.seq_lens, s.next_tokens, rows, *expanded]


@case
def updates(s):
    launchers, counts = runner("input_batch"), torch.zeros(SLOTS, s.vocabulary, dtype=torch.int32)
    given = s.seq_lens, s.logit_starts, s.states, s.prefill_len
    results = list(launchers.get_num_sampled_and_rejected(s.num_sampled.clamp(min=1), *given))
    if not is_before("vllm", "0.36"):
        results += launchers.get_num_sampled_and_rejected(s.num_sampled + 7, *given, single_token=True)
    sampled = s.tokens(s.count, DRAFTS + 1 if s.drafts.any() else 1).long()
    step = s.computed, s.last_sampled, counts, sampled, s.num_sampled, s.num_rejected
    launchers.post_update(s.states, *step, s.query_starts, s.all_tokens, s.total_len)
    # As an earlier stage of a pipeline hears of it, when a request has left.
    left = s.states.masked_fill(torch.arange(s.count) == 1, -1)
    launchers.post_update(
        left, *step, None, s.all_tokens, s.total_len, s.tokens(s.count, DRAFTS).long(), s.draft_tokens
    )
    launchers.post_update_num_computed_tokens(s.states, s.computed, s.query_starts)
    return [*results, s.computed, s.last_sampled, counts, s.all_tokens, s.total_len, s.draft_tokens]


@case
def grammars(s):
    worker = of_this_release(
        runner("structured_outputs").StructuredOutputsWorker,
        max_num_logits=64,
        vocab_size=s.vocabulary,
        device=HOST,
        mask_stride=DRAFTS + 1,
    )
    masks = s.random.integers(-(2**31), 2**31, (2 * (DRAFTS + 1), -(-s.vocabulary // 32)), dtype=np.int32)
    worker.apply_grammar_bitmask(s.logits, s.batch(), ["2", "0"], masks)
    return [s.logits]


@case
def penalties(s):
    launchers = runner("sample.penalties")
    seen = torch.full((SLOTS, -(-s.vocabulary // 32)), 5, dtype=torch.int32)
    counts = torch.ones(SLOTS, s.vocabulary, dtype=torch.int32)
    launchers.bincount(
        s.states, s.all_tokens, s.prompt_len, s.prefill_len, seen, counts, int(s.prefill_len.max())
    )
    settings = s.choice(1, 1.3, 0.7), s.choice(0, 0.4), s.choice(0, -0.6)
    launchers.apply_penalties(
        s.logits, s.row_states, s.tokens(s.num_logits), s.depths, *settings, seen, counts
    )
    return [seen, counts, s.logits]


@case
def biases(s):
    def table():
        return ints([s.random.permutation(s.alphabet)[:4] for _ in range(SLOTS)])

    def sizes():
        return s.choice(0, 1, 4, dtype=torch.int32)

    allowed, biased = (sizes(), table()), (sizes(), table(), torch.randn(SLOTS, 4))
    stops = s.choice(0, 99, 99, dtype=torch.int32), sizes(), s.choice(0, 1, dtype=torch.int32), table()
    positions = s.positions[s.logit_rows]
    runner("sample.logit_bias").apply_logit_bias(
        s.logits, s.row_states, positions, *allowed, *biased, *stops, True
    )
    return [s.logits]


@case
def bad_words(s):
    lengths = s.random.choice([1, 2, 2, 2, 3, 3, 4], (SLOTS, 9))
    offsets = ints(np.pad(lengths.cumsum(1), ((0, 0), (1, 0))))
    words = s.tokens(SLOTS, 40), offsets, s.choice(0, 3, 7, dtype=torch.int32)
    history = s.all_tokens, s.prompt_len, s.total_len, s.tokens(s.num_logits), s.depths
    runner("sample.bad_words").apply_bad_words(s.logits, s.row_states, *words, *history, 7)
    return [s.logits]


@case
def filters(s):
    runner("sample.gumbel").apply_temperature(s.logits, s.row_states, s.choice(0, 1, 0.3, 2))
    runner("sample.min_p").apply_min_p(s.logits, s.row_states, s.choice(0, 0.001, 0.3))
    return [s.logits]


@case
def logprobs(s):
    launchers, sampled = runner("sample.logprob"), s.tokens(s.num_logits).long()
    named = SimpleNamespace(
        num_token_ids=SimpleNamespace(gpu=s.choice(0, 1, 4, dtype=torch.int32)),
        token_ids=SimpleNamespace(gpu=s.tokens(SLOTS, 4)),
    )
    results = []
    for likeliest, most_named in ((2, 0), (0, 4), (2, 4), (6, 4)):
        results += launchers.compute_topk_scores(
            s.logits, likeliest, sampled, None, named, s.row_states, most_named
        )[:3]
    following = runner("sample.prompt_logprob").get_prompt_logprobs_token_ids
    return [*results, following(s.num_tokens, s.query_starts, s.states, s.computed, s.all_tokens)]


@case
def positions_in_space(s):
    rope = runner("mm.rope").RopeState(3, SLOTS, MAX_TOKENS, CONTEXT, HOST)
    rope.prefill_positions.gpu.random_(0, 99)
    rope.prefill_delta.gpu.random_(-9, 9)
    known = s.computed if is_before("vllm", "0.35") else s.positions
    rope.prepare_positions(s.states, s.query_starts, s.prefill_len, known)
    return [rope.positions]


@case
def prompt_embeddings(s):
    sizes = {"max_num_reqs": SLOTS, "hidden_size": 24, "dtype": torch.float32, "device": HOST}
    kind = runner("model_states.prompt_embeds").PromptEmbedsState
    state = kind(*sizes.values(), *([] if is_before("vllm", "0.36") else [True]))
    for index, slot in enumerate(s.states_np):
        length = int(s.prompt_len[slot])
        request = SimpleNamespace(
            req_id=str(index),
            prompt_embeds=torch.randn(length, 24) if index != 2 else None,
            prompt_is_token_ids=(s.random.random(length) < 0.4).tolist() if index % 2 else None,
            prompt_embeds_offset=0,
        )
        state.add_request(int(slot), request)
    state.apply_staged_writes()
    embeddings = torch.randn(s.num_tokens, 24)
    state.apply(s.batch(), s.computed, embeddings)
    return [embeddings]


@case
def greedy_verification(s):
    launchers, zeros = runner("spec_decode.rejection_sampler"), torch.zeros(SLOTS)
    s.logits[:, s.alphabet[:2]] += 50
    s.input_ids = ints(s.random.choice(s.alphabet[:2], s.num_tokens))
    rows = s.row_states, s.depths
    drafts, positions = launchers.gather_draft_sampled(
        s.input_ids, s.positions, s.logit_rows, *rows, s.prefill_len
    )
    sampled, counts = runner("spec_decode.rejection_sampler_utils").rejection_sample(
        s.logits, None, drafts, s.logit_starts, positions, s.states, *rows, zeros, zeros.long(), DRAFTS
    )
    flat = torch.zeros(s.num_logits, dtype=torch.long)
    launchers._flatten_sampled_kernel[(s.count,)](flat, sampled, sampled.stride(0), counts, s.logit_starts)
    best = runner("sample.gumbel").gumbel_sample(
        s.logits, s.row_states, zeros, zeros.long(), positions, True, False
    )
    s.logits[0, 3] = float("nan")
    return [drafts, positions, counts, flat, best, runner("sample.greedy_argmax").greedy_argmax(s.logits)]


@case
def ngrams(s):
    results = []
    for shortest, longest in ((1, 1), (1, 4), (3, 5)):
        config = SimpleNamespace(
            speculative_config=SimpleNamespace(
                prompt_lookup_min=shortest, prompt_lookup_max=longest, num_speculative_tokens=DRAFTS
            ),
            scheduler_config=SimpleNamespace(max_num_seqs=SLOTS),
            model_config=SimpleNamespace(max_model_len=CONTEXT),
        )
        states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=s.all_tokens), total_len=SimpleNamespace(gpu=s.total_len)
        )
        drafter = runner("spec_decode.ngram.speculator").NgramGPUSpeculator(config, HOST, states)
        results.append(
            drafter.propose(s.batch(), *[None] * 4, s.num_sampled, None, s.last_sampled, *[None] * 3)
        )
    return results


@case
def eagle(s):
    launchers, into = runner("spec_decode.target_dependent_ar.speculator"), buffers()
    last_rows, step, sources = torch.ones(SLOTS, dtype=torch.long), torch.tensor(4), torch.arange(SLOTS)
    launchers.prepare_prefill_inputs(
        last_rows, step, into, s.batch(), s.num_sampled, s.num_rejected, s.last_sampled, s.next_tokens, SLOTS
    )
    accepted = torch.cat(
        [torch.arange(s.query_starts[index], last_rows[index] + 1) for index in range(s.count)]
    )
    results = [into.input_ids[accepted], into.positions[accepted], last_rows]
    results += [x.clone() for x in (step, into.query_start_loc, into.seq_lens)]
    into.input_ids.zero_(), into.positions.copy_(torch.arange(MAX_TOKENS) * 30)
    drafts, hidden = s.draft_tokens, torch.zeros(SLOTS, 24)
    drafter = SimpleNamespace(
        draft_tokens=drafts,
        input_buffers=into,
        sample_src_positions=sources,
        max_model_len=50,
        max_num_reqs=SLOTS,
        advance_draft_positions=True,
    )
    launchers.TargetDependentARSpeculator._prepare_decode_inputs(
        drafter, s.batch(), s.num_rejected, s.count, False, None
    )
    new = s.tokens(s.count).long(), step.fill_(1), torch.randn(s.count, 24)
    launchers.update_draft_inputs(*new, drafts, hidden, into, sources, s.count, ints(50), DRAFTS)
    return [
        *results,
        drafts,
        hidden,
        sources,
        into.input_ids,
        into.positions,
        into.query_start_loc,
        into.seq_lens,
    ]


@case
def strict_thinking(s):
    if is_before("vllm", "0.36"):
        return []
    launcher = import_module("vllm.models.ergo.strict_thinking").apply_strict_thinking
    scanned, closed = (
        s.total_len - s.choice(0, 1, 4, dtype=torch.int32),
        s.choice(0, 0, 0, 1, dtype=torch.bool),
    )
    rows = s.row_states, s.depths, s.input_ids[s.logit_rows], s.positions[s.logit_rows]
    end, *excluded = s.alphabet
    launcher(
        s.logits,
        s.all_tokens,
        s.total_len,
        s.prefill_len,
        scanned,
        closed,
        *rows,
        end,
        torch.tensor(excluded),
    )
    return [s.logits, scanned, closed]


@case
def mtp_modules(s):
    if is_before("vllm", "0.35"):
        return []
    launchers, into, window = runner("spec_decode.multi_module_mtp.speculator"), buffers(), DRAFTS - 1
    last_rows, overrides = torch.ones(SLOTS, dtype=torch.long), torch.zeros(SLOTS, window, dtype=torch.long)
    ids, counts = s.tokens(SLOTS, window).long(), ints(s.random.integers(0, window + 1, SLOTS))
    hidden, embeds, target = torch.randn(3, MAX_TOKENS, 24)
    old_hidden, old_embeds = torch.randn(2, SLOTS, window, 24)
    into.query_start_loc[: s.count + 1] = s.query_starts
    sampled = s.num_sampled, s.num_rejected, s.last_sampled, s.tokens(DRAFTS, SLOTS)
    launchers.prepare_input_buffers(
        s.count, s.batch(), ids, counts, *sampled, overrides, into, last_rows, SLOTS, DRAFTS
    )
    states = hidden, target, old_hidden, counts, embeds, old_embeds
    launchers.prepare_input_hidden_states_and_embeddings(
        s.count, int(s.new.max()), *states, s.batch(), into, s.num_rejected, DRAFTS
    )
    slots = torch.arange(2 * s.num_tokens).view(2, -1)
    launchers.pad_trailing_draft_slots(slots, into.query_start_loc, last_rows[: s.count], s.count)
    used = slots[0][slots[0] >= 0]
    results = [x[used] for x in (into.input_ids, into.positions, hidden, embeds)]
    for states in (torch.full_like(s.states, -1), s.states):
        windows = ids, old_embeds, old_hidden, counts
        launchers.cache_inputs(into, embeds, hidden, *windows, last_rows, states, s.count, DRAFTS, True)
        results += [x.clone() for x in windows]
    drafts = s.tokens(s.count).long(), torch.randn(s.count, 24)
    launchers.update_draft_inputs(*drafts, into, embeds, last_rows, s.states, s.count)
    results += [into.input_ids[used], embeds[used], into.query_start_loc, into.seq_lens]
    return [*results, slots, last_rows, overrides]


@case
def draft_model(s):
    into, more, last_rows = buffers(), buffers(), torch.ones(SLOTS, dtype=torch.long)
    total = runner("spec_decode.standalone_ar.speculator").prepare_prefill_inputs(
        into, s.batch(), s.last_sampled, s.num_rejected, more.input_ids, more.positions, last_rows, SLOTS, 50
    )
    return [ints(total), more.input_ids, more.positions, last_rows, into.query_start_loc, into.seq_lens]


@case
def dflash(s):
    into, results = buffers(), []
    for from_anchor in (False, True):
        outputs = [torch.ones(MAX_TOKENS, dtype=torch.long) for _ in range(3)]
        outputs += [torch.ones(SLOTS * DRAFTS, dtype=torch.long) for _ in range(3)]
        outputs += [torch.zeros(SLOTS), torch.zeros(SLOTS, dtype=torch.long)]
        sampled = (
            s.num_sampled,
            s.num_rejected,
            s.last_sampled,
            s.next_tokens,
            torch.rand(SLOTS),
            torch.arange(SLOTS),
        )
        table = ints(s.random.integers(0, 9, (SLOTS, CONTEXT // BLOCK)))
        blocks = (BLOCK,) if is_before("vllm", "0.35") else (BLOCK, BLOCK)
        # Earlier releases give a slot to a draft past the end of the context. The stand-in never does.
        context = CONTEXT if is_before("vllm", "0.36") else 60
        sizes = DRAFTS + 1 - from_anchor, DRAFTS, SLOTS, MAX_TOKENS, context, from_anchor
        runner("spec_decode.dflash.speculator").prepare_dflash_inputs(
            into, *outputs, s.batch(), *sampled, table, *blocks, 0, 1, 1, 7, *sizes
        )
        inputs = into.input_ids, into.positions, into.is_padding, into.query_start_loc, into.seq_lens
        results += [*outputs, *(x.clone() for x in inputs)]
    return results


def drawn(rows, logits, drafts=None):
    """Returns how often each token is drawn from the same logits, with or without a draft to verify."""
    ones, seeds, states = torch.ones(rows), torch.arange(rows) * 7919, torch.arange(rows)
    if drafts is None:
        tokens = runner("sample.gumbel").gumbel_sample(
            2 * logits.repeat(rows, 1), states, 2 * ones, seeds, states % 5, True, False
        )
    else:
        depths, pairs = ints([0, 1] * rows), states.repeat_interleave(2)
        step = ints([0, drafts] * rows), ints(range(0, 2 * rows + 1, 2)), depths.long(), states, pairs, depths
        sampled, counts = runner("spec_decode.rejection_sampler_utils").rejection_sample(
            logits.repeat(2 * rows, 1), None, *step, ones, seeds, 1
        )
        tokens = sampled[:, 0]
        assert ((counts == 2) == (tokens == drafts)).all()
    return torch.bincount(tokens, minlength=len(logits)).tolist()
