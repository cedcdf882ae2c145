"""Starts and calls that the tests here share. Those that take the engine run in its process."""

from dataclasses import replace

from tests.engines.harness.checks import situations
from tests.engines.harness.models import checkpoint
from tests.engines.sglang_tests.rig.patch_list import without


def started(target, arguments, family="llama", model=None, dtype=None, unpatched=(), **changes):
    environment = without(",sglang.".join(unpatched)) if unpatched else {}
    options = situations.small_options(
        target, family, dtype or target.dtypes[0], engine_arguments=arguments, environment=environment
    )
    return target.offline(replace(options, model=model or options.model, **changes))


def generate(engine, prompts, params, fields=None):
    """Returns SGLang's own results, or the message with which it refuses."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    # `Engine.generate` lacks some fields of the server's route.
    request = GenerateReqInput(input_ids=prompts, sampling_params=params, **fields or {})
    try:
        return engine.loop.run_until_complete(anext(engine.tokenizer_manager.generate_request(request, None)))
    except ValueError as error:
        return str(error)


def refusal_of(scheduler, family, arguments):
    from sglang.srt.server_args import ServerArgs

    from dlpatch import DlpatchError

    try:
        ServerArgs(model_path=checkpoint(family), **arguments).resolve_once()
    except (DlpatchError, RuntimeError) as error:
        return str(error)
    return None


def masked_logits(model, tokens, mask, positions=None):
    """Returns the logits of a transformers model under a mask [heads or 1, tokens, tokens], which it adds."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens]), attention_mask=mask[None], position_ids=positions).logits[0]


def load(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
