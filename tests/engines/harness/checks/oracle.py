"""The process that runs transformers for `reference`. It has no dlpatch, and no device but the CPU."""

import json
import math
import sys
from functools import lru_cache, partial
from pathlib import Path

from packaging.version import Version

from tests.engines.harness.checks.quantised_model import is_quantised, load_quantised
from tests.engines.harness.running.processes import answer_calls, hide_device_libraries


class Oracle:
    def logits(self, folder, tokens, first, dtype, attention_scale):
        import torch

        model = load(folder, dtype, attention_scale)
        inputs = {"input_ids": torch.tensor([tokens])}
        with torch.inference_mode():
            return model(**inputs, use_cache=False).logits[0, first:].float().numpy()

    def pooled(self, folder, tokens):
        """Returns a classifier's logits, or else the last hidden state of each token."""
        import torch

        model = load(folder, "float32", 1.0)
        with torch.inference_mode():
            if "Classification" in type(model).__name__:
                return model(torch.tensor([tokens])).logits[0].numpy()
            return model.base_model(torch.tensor([tokens])).last_hidden_state[0].numpy()

    def input_ranges(self, folder, tokens):
        import torch

        def note(name, module, inputs):
            ranges[name] = inputs[0].min().item(), inputs[0].max().item()

        model, ranges = load.__wrapped__(folder, "float32", 1.0), {}
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(partial(note, name))
        with torch.inference_mode():
            model(torch.tensor([tokens]))
        return ranges


@lru_cache(maxsize=4)
def load(folder, dtype, attention_scale):
    if (adapter := Path(folder, "adapter_config.json")).exists():
        import peft

        base = json.loads(adapter.read_text())["base_model_name_or_path"]
        adapted = peft.PeftModel.from_pretrained(load.__wrapped__(base, dtype, attention_scale), folder)
        return adapted if is_quantised(base) else adapted.merge_and_unload()
    if is_quantised(folder):
        return load_quantised(folder, partial(load_plain, dtype=dtype, attention_scale=attention_scale))
    model, left_over = load_plain(folder, dtype, attention_scale)
    assert not left_over, f"{folder} has tensors that its architecture lacks: {left_over}"
    return model


def load_plain(folder, dtype, attention_scale):
    """Returns the model, and the names of the tensors that it has no place for."""
    import torch
    import transformers

    keyword = "dtype" if Version(transformers.__version__) >= Version("4.56") else "torch_dtype"
    config = transformers.AutoConfig.from_pretrained(folder)
    model, loading = getattr(transformers, config.architectures[0]).from_pretrained(
        folder, **{keyword: getattr(torch, dtype)}, attn_implementation="eager", output_loading_info=True
    )
    left_over = loading.pop("unexpected_keys")
    assert not any(loading.values()), f"{folder} is not a checkpoint of its architecture: {loading}"
    if model.config.model_type == "deepseek_v4":
        # It keeps some weights in float32, and then cannot multiply them with the rest.
        for layer in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
            layer.to(getattr(torch, dtype))
    yarn = getattr(model.config, "rope_scaling", None)
    has_yarn = model.config.model_type == "deepseek_v2" and yarn and "factor" in yarn
    for name, module in model.named_modules():
        if name.endswith("self_attn") and hasattr(module, "scaling"):
            if has_yarn and math.isclose(module.scaling, module.qk_head_dim**-0.5):
                # Unlike the model's own code and later releases, this one leaves YaRN out of the scale.
                module.scaling *= (0.1 * yarn.get("mscale_all_dim", 0) * math.log(yarn["factor"]) + 1) ** 2
            module.scaling *= attention_scale
        if type(module).__name__ == "DeepseekV2Moe" and not hasattr(module, "num_experts"):
            module.num_experts = model.config.n_routed_experts  # some releases read it and never set it
    return model.eval(), left_over


if __name__ == "__main__":
    hide_device_libraries()
    answer_calls(sys.argv[-1], Oracle())
