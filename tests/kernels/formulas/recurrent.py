"""The recurrent ops, one token after another."""

import torch
from torch.nn.functional import softplus


def token_by_token(step, result, state, batch):
    state, token = state.clone(), 0
    slots = batch.state_reads.tolist(), batch.state_writes.tolist()
    for new, total, read, write in zip(batch.query_lens, batch.kv_lens, *slots, strict=True):
        current = state[read].clone() if new < total else torch.zeros_like(state[0])
        for _ in range(new):
            current, result[token] = step(current, token)
            token += 1
        state[write] = current
    return [result, state]


def causal_conv1d(spec, x, weight, bias, state, batch):
    def step(past, token):
        seen = torch.cat((past, x[token, None]))
        total = sum(seen[tap] * weight[:, tap] for tap in range(spec.width)) + (0 if bias is None else bias)
        return seen[1:], total / (1 + torch.exp(-total)) if spec.silu else total

    return token_by_token(step, torch.zeros_like(x), state, batch)


def gated_delta(spec, query, key, value, dt, beta, a_log, dt_bias, state, batch):
    def step(past, token):
        q, k = (x[token].repeat_interleave(spec.value_heads // spec.key_heads, 0) for x in (query, key))
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        rate, time = a_log.exp()[:, None], (dt[token] + dt_bias).view(spec.value_heads, -1)
        decay = spec.decay_floor * (rate * time).sigmoid() if spec.decay_floor else -rate * softplus(time)
        past = past * decay.exp()[:, None]
        error = value[token] - torch.einsum("hvk,hk->hv", past, k)
        new = past + torch.einsum("h,hv,hk->hvk", spec.beta_scale * beta[token].sigmoid(), error, k)
        return new, torch.einsum("hvk,hk->hv", new, q) / spec.key_dim**0.5

    return token_by_token(step, torch.zeros_like(value), state, batch)


def selective_scan(spec, x, dt, b, c, a, d, dt_bias, state, batch):
    def step(past, token):
        own_b, own_c = (each[token].repeat_interleave(spec.heads // spec.groups, 0) for each in (b, c))
        time = softplus(dt[token] + dt_bias).clamp(*spec.dt_limit or (0, torch.inf))
        decay = (a.view(spec.heads, 1, -1) * time[:, None, None]).exp()
        new = past * decay + torch.einsum("h,hp,hn->hpn", time, x[token], own_b)
        return new, torch.einsum("hpn,hn->hp", new, own_c) + d[:, None] * x[token]

    return token_by_token(step, torch.zeros_like(x), state, batch)


def gated_rms_norm(spec, x, gate, weight):
    share = gate.sigmoid() * (gate if spec.activation == "silu" else 1)
    parts = (x * share if spec.gate_first else x).chunk(spec.groups, -1)
    normed = torch.cat(
        [torch.nn.functional.rms_norm(part, part.shape[-1:], eps=spec.eps) for part in parts], -1
    )
    return [normed * weight * (1 if spec.gate_first else share)]
