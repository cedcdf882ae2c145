"""A user's logits processor. Only an engine imports this module."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Ban(LogitsProcessor):
    """Rules out the token that a request names in `extra_args`."""

    def __init__(self, vllm_config, req_states):
        self.banned = torch.full((req_states.max_num_reqs,), -1, device=req_states.device)

    def add_request(self, req_idx, sampling_params):
        token = (sampling_params.extra_args or {}).get("banned", -1)
        self.banned[req_idx : req_idx + 1].fill_(token)
        return token >= 0

    def apply(self, logits, ctx):
        tokens = torch.arange(logits.shape[1], device=logits.device)
        return logits.masked_fill_(tokens == self.banned[ctx.expanded_idx_mapping, None], float("-inf"))
