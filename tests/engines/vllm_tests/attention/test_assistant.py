"""Gemma 4's assistant, which drafts from the caches of the model's own layers."""

import shutil

import pytest

from tests.engines.harness.protocol import Options, Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.survey import pairs
from tests.engines.survey.models import tiny_checkpoint
from tests.engines.vllm_tests.attention.test_sparse import assert_answers
from tests.engines.vllm_tests.starts import IN_PROCESS

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]

DRAFTS = 3


def assistant_for(checkpoint, folder):
    import torch
    import transformers

    plain = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "enable_moe_block": False}
    text = checkpoint.config | plain | {"hidden_size": 128, "final_logit_softcapping": None}
    config = transformers.Gemma4AssistantConfig(
        text_config=text, backbone_hidden_size=checkpoint.config["hidden_size"]
    )
    torch.manual_seed(0)
    assistant = transformers.Gemma4AssistantForCausalLM(config).float().eval()
    for weight in assistant.parameters():
        if weight.dim() == 2:
            weight.data.normal_(0, weight.shape[1] ** -0.5)
    shutil.copytree(checkpoint.folder, folder)
    assistant.save_pretrained(folder)
    return assistant


def expected_drafts(model, assistant, tokens):
    """Returns transformers' drafts after these tokens, at the position that vLLM gives them."""
    import torch

    with torch.no_grad():
        output = model.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        hidden, caches, drafts = output.last_hidden_state[:, -1:], dict(output.shared_kv_states), tokens[-1:]
        window = model.config.sliding_window
        caches["sliding_attention"] = [x[:, :, -window:] for x in caches["sliding_attention"]]
        for _ in range(DRAFTS):
            inputs = torch.cat((model.get_input_embeddings()(torch.tensor([drafts[-1:]])), hidden), -1)
            position = torch.tensor([[len(tokens) - 2]])
            step = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=caches)
            hidden, drafts = step.last_hidden_state, [*drafts, int(step.logits.argmax())]
    return drafts[1:]


def record_drafts(llm):
    def record(worker):
        speculator, worker.drafts = worker.model_runner.speculator, []
        propose = speculator.propose

        def recording(*args, **kwargs):
            drafts = propose(*args, **kwargs)
            worker.drafts += drafts.tolist()
            return drafts

        speculator.propose = recording

    llm.collective_rpc(record)


def recorded_drafts(llm):
    return llm.collective_rpc(lambda worker: worker.drafts)[0]


def test_its_drafts_are_those_of_transformers(target, tmp_path):
    import torch
    import transformers

    checkpoint, prompt = tiny_checkpoint("Gemma4ForCausalLM"), random_prompt(60, "assistant")
    assistant = assistant_for(checkpoint, tmp_path / "assistant")
    drafter = {"model": str(tmp_path / "assistant"), "method": "mtp", "num_speculative_tokens": DRAFTS}
    settings = {"engine_arguments": {"speculative_config": drafter}, "environment": IN_PROCESS}
    with target.offline(Options(checkpoint.folder, "float32", **settings, **pairs.SIZES)) as engine:
        engine.run(record_drafts)
        ((answer,),) = engine.generate([Request(prompt, Sampling(6))])
        drafts = engine.run(recorded_drafts)
        answers = engine.generate([Request(each, pairs.SAMPLING) for each in pairs.PROMPTS])
    assert_answers(checkpoint, pairs.PROMPTS, answers)
    model = transformers.Gemma4ForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32, experts_implementation="eager"
    )
    # A random assistant is always wrong, so each step adds one token.
    assert drafts[:4] == [expected_drafts(model, assistant, prompt + answer.tokens[:n]) for n in range(1, 5)]
