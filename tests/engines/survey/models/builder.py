"""The process in which transformers builds the survey's checkpoints and runs them. It has no dlpatch."""

import gc
import inspect
import json
import runpy
import sys
from functools import lru_cache

from tests.engines.harness.running.processes import ROOT, answer_calls, hide_device_libraries

CORRECTIONS = ROOT / "dlpatch/verify/reference/corrections.py"


class Builder:
    def config(self, model_class):
        from tests.engines.survey.models.shrinking import tiny_config

        return json.dumps(tiny_config(_class(model_class).config_class).to_diff_dict())

    def save(self, model_class, config, renamed, folder):
        from tests.engines.survey.models.weights import save_weights

        save_weights(_class(model_class), config, renamed, folder)

    def logits(self, folder, model_class, tokens, first):
        import torch

        model, inputs = _load(folder, model_class), {"input_ids": torch.tensor([tokens])}
        if getattr(model.config, "prefix_lm", False):
            inputs["token_type_ids"] = (torch.arange(len(tokens)) <= first).long()[None]
        with torch.inference_mode():
            output = model(**inputs, use_cache=False)
        return output.logits[0, first:].float().numpy()


def _class(name):
    import transformers

    return getattr(transformers, name)


@lru_cache(maxsize=1)
def _load(folder, model_class):
    import torch

    model, loading = _class(model_class).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(loading.values()), f"transformers does not read back what it saved: {loading}"
    runpy.run_path(str(CORRECTIONS))["correct"](model)
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    if pixels and pixels.default is pixels.empty:
        return model.language_model.eval()
    # A model that also speaks makes its text in this part.
    return getattr(model, "thinker", model).eval()


if __name__ == "__main__":
    hide_device_libraries()
    # Gemma 3n's tower is timm's, which imports torchvision. `dlpatch install` brings one that loads.
    del sys.modules["torchvision"], sys.modules["timm"]
    gc.set_threshold(50_000)
    answer_calls(sys.argv[-1], Builder())
