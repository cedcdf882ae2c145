"""Generates the state of vLLM's runner before a step, from a seed."""

from types import SimpleNamespace

import numpy as np
import torch

SLOTS, CONTEXT, BLOCK, DRAFTS, MAX_TOKENS = 9, 96, 8, 3, 400
KINDS = {
    "decodes": ["decode"] * 4,
    "mixed": ["decode", "first chunk", "last chunk", "middle chunk", "last token", "decode"],
    "drafts": [
        "drafts",
        "drafts",
        "decode",
        "last token with drafts",
        "middle chunk",
        "drafts",
        "last chunk",
    ],
}


def ints(values, dtype=torch.int32):
    return torch.tensor(np.asarray(values), dtype=dtype)


def starts(lengths):
    return np.concatenate([[0], np.cumsum(lengths)])


class Step:
    """Its tokens are few and repeat, so that penalties, bad words and n-grams find them."""

    def __init__(self, kind, seed, vocabulary):
        self.random, self.vocabulary = np.random.default_rng(seed), vocabulary
        torch.manual_seed(seed)
        self.alphabet = [
            *self.random.choice(range(32, vocabulary - 1), 3, replace=False).tolist(),
            31,
            vocabulary - 1,
        ]
        self.count = len(KINDS[kind])
        self.states_np = self.random.permutation(SLOTS)[: self.count]
        self.states = ints(self.states_np, torch.long)
        prefill = self.random.integers(20, 40, SLOTS)
        computed, total, new, drafts = np.zeros(SLOTS, int), prefill.copy(), [], []
        for state, what in zip(self.states_np, KINDS[kind], strict=True):
            length = prefill[state]
            drafts.append(self.random.integers(1, DRAFTS + 1) * what.endswith("drafts"))
            cached, tokens = {
                "first chunk": (0, 11),
                "middle chunk": (5, 9),
                "last chunk": (length - 7, 7),
                "last token": (length - 1, 1),
            }.get(what.removesuffix(" with drafts"), (length + self.random.integers(0, 30), 1))
            computed[state], total[state] = cached, max(length, cached + 1)
            new.append(tokens + drafts[-1])
        self.new, self.drafts = np.array(new), np.array(drafts)
        self.prefill_len, self.computed, self.total_len = ints(prefill), ints(computed), ints(total)
        self.prompt_len = self.prefill_len - ints(self.random.integers(0, 5, SLOTS))
        self.all_tokens = self.tokens(SLOTS, CONTEXT)
        self.last_sampled, self.draft_tokens = self.tokens(SLOTS, 1).long(), self.tokens(SLOTS, DRAFTS).long()
        self.next_tokens = self.tokens(2, SLOTS)
        self.query_starts, self.logit_starts = ints(starts(new)), ints(starts(self.drafts + 1))
        self.num_tokens, self.num_logits = sum(new), int(self.logit_starts[-1])
        self.seq_lens = self.computed[self.states] + ints(new)
        cached = computed[self.states_np]
        self.positions = ints(
            np.concatenate([np.arange(n) + c for n, c in zip(new, cached, strict=True)]), torch.long
        )
        self.input_ids = self.tokens(self.num_tokens)
        self.row_states = self.states.repeat_interleave(ints(self.drafts + 1))
        self.depths = ints(np.concatenate([np.arange(d + 1) for d in drafts]))
        self.logit_rows = (
            (self.query_starts[1:] - ints(self.drafts) - 1).repeat_interleave(ints(self.drafts + 1)).long()
        )
        self.logit_rows += self.depths
        self.logits = torch.randn(self.num_logits, vocabulary) * 3
        has_sampled = self.seq_lens >= self.prefill_len[self.states]
        self.num_sampled = ints(self.random.integers(1, self.drafts + 2)) * has_sampled
        self.num_rejected = (ints(self.drafts) + 1 - self.num_sampled) * has_sampled

    def tokens(self, *shape):
        return ints(self.random.choice(self.alphabet, shape))

    def choice(self, *values, dtype=torch.float32):
        """Returns one of the values for each request's slot."""
        return torch.tensor(self.random.choice(values, SLOTS), dtype=dtype)

    def batch(self):
        """Returns what the launchers read of vLLM's `InputBatch`."""
        return SimpleNamespace(
            req_ids=[str(index) for index in range(self.count)],
            num_reqs=self.count,
            num_tokens=self.num_tokens,
            idx_mapping=self.states,
            idx_mapping_np=self.states_np,
            query_start_loc=self.query_starts,
            query_start_loc_np=self.query_starts.numpy(),
            num_scheduled_tokens=self.new,
            num_computed_tokens_np=self.computed.numpy()[self.states_np],
            seq_lens=self.seq_lens,
            input_ids=self.input_ids,
            positions=self.positions,
            cu_num_logits=self.logit_starts,
        )
