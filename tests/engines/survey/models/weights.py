"""Gives a model of transformers random weights, and saves it in the layout of published checkpoints."""

import copy
import re
from pathlib import Path

import torch
from safetensors.torch import load, save_file

from tests.engines.harness.models.tokenizer import ANSWER_IDS

MOST_PARAMETERS = 80_000_000
NOISE = 0.2
# How much a matrix enlarges its input, by its name. Attention and routing are sharp, and the activations
# reach the limits that some models put on them.
GAINS = {
    r"\b(q_proj|q_b_proj|gate|router)\b": 2.0,
    r"\b(gate_proj|up_proj|gate_up_proj)\b": 3.0,
    r"\bdown_proj\b": 0.2,
}
LOGIT_DEVIATION = 2.0


def save_weights(model_class, config: dict, renamed: dict[str, str], folder: str):
    def build():
        return model_class(model_class.config_class.from_dict(copy.deepcopy(config)))

    with torch.device("meta"):
        sizes = {name: value.numel() for name, value in build().state_dict().items()}
    assert sum(sizes.values()) <= MOST_PARAMETERS, (
        f"It is not tiny, above all in {max(sizes, key=sizes.get)}."
    )
    torch.manual_seed(0)
    model = build()
    _randomise(getattr(model, "thinker", model))
    model.to(torch.bfloat16).save_pretrained(folder)
    for pattern, replacement in renamed.items():
        tensors = load((file := Path(folder) / "model.safetensors").read_bytes())
        tensors = {re.sub(pattern, replacement, name): value for name, value in tensors.items()}
        save_file(tensors, file, metadata={"format": "pt"})


@torch.no_grad()
def _randomise(model):
    for name, value in model.named_parameters():
        if not value.is_floating_point():
            continue
        if value.squeeze().ndim < 2 or re.search(r"bias$|norm\w*\.weight$", name):
            _add_noise(value)
        else:
            gain = next((gain for pattern, gain in GAINS.items() if re.search(pattern, name)), 1.0)
            inputs = value[0].numel() if value.ndim > 3 else value.shape[-1]
            value.normal_(0, gain / inputs**0.5)
    for name, value in model.named_buffers():
        # The other buffers are constants, which an engine may compute for itself.
        if value.is_floating_point() and re.search(r"(_bias|_scalar)$", name):
            _add_noise(value)
        if name.endswith("tid2eid"):  # each token's experts
            value.copy_(torch.rand(len(value), 8).argsort(-1)[:, : value.shape[1]])
    if head := model.get_output_embeddings():
        head.weight.normal_(0, LOGIT_DEVIATION / head.weight.shape[-1] ** 0.5)
        # The model answers in words: no answer ends early, or holds the placeholder of an image.
        head.weight[: ANSWER_IDS.start] *= 0.1
        head.weight[ANSWER_IDS.stop :] *= 0.1


def _add_noise(value):
    """Zeros and ones would hide an engine that drops a bias or a norm's weight."""
    value.add_(NOISE * torch.randn_like(value))
