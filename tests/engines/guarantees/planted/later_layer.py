"""A user's own pack, which patches the engine's loading and spoils the MLP of the third layer."""

import os

import dlpatch

ENGINE = os.environ["PLANTED_ENGINE"]
# What loads a model, and where the model is afterwards.
LOADERS = {
    "lmdeploy": (
        "lmdeploy.pytorch.weight_loader.model_weight_loader:load_model_weights",
        lambda _, model: model,
    ),
    "vllm": (
        "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.load_model",
        lambda model, _: model,
    ),
    "sglang": ("sglang.srt.model_executor.model_runner:ModelRunner.load_model", lambda _, self: self.model),
}

pack = dlpatch.Pack("acme", engine=ENGINE)


@pack.wrap(LOADERS[ENGINE][0], reason="It is the fault.", order=1)
def tune(original, *args, **kwargs):
    import torch

    result = original(*args, **kwargs)
    weights = dict(LOADERS[ENGINE][1](result, *args[:1]).named_parameters())
    with torch.inference_mode():
        weights["model.layers.2.mlp.down_proj.weight"].data.mul_(1.1)
    return result
