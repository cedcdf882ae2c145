"""The checks of patches/quantised.py, in the form of `patch_checks`."""

from argparse import ArgumentParser
from dataclasses import replace
from tempfile import TemporaryDirectory

import pytest
from safetensors.torch import load_file

from tests.engines.harness.models import checkpoint
from tests.engines.sglang_tests.rig.damaged import without_scales
from tests.engines.sglang_tests.rig.patch_checks import fails_with
from tests.engines.sglang_tests.rig.weights_checks import load


def _config(name, **arguments):
    from sglang.srt.configs.model_config import ModelConfig

    return ModelConfig(checkpoint(name), dtype="float16", **arguments)


def _updater(scheduler):
    """SGLang's own updater, for a second model that is quantised."""
    model = load(scheduler, checkpoint("awq"), "float16")
    return replace(
        scheduler.tp_worker.model_runner.weight_updater,
        model_config=_config("awq"),
        get_model=lambda: model,
        update_model_fields=lambda *args, **kwargs: None,
    )


@fails_with("--quantization: invalid choice")
def any_format_name(scheduler):
    from sglang.srt.server_args import ServerArgs

    parser = ArgumentParser(exit_on_error=False)
    ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path", "any", "--quantization", "ascend"]).quantization == "ascend"


@fails_with("SGLang sees 'fp8'")
def hide_quantisation(scheduler):
    seen = getattr(_config("fp8_deepseek").hf_config, "quantization_config", {}).get("quant_method")
    assert not seen, f"SGLang sees {seen!r}"


@fails_with("does not match the quantization method")
def checkpoint_format(scheduler):
    assert _config("modelslim", quantization="ascend").quantization is None


@fails_with("no layer is packed")
def quantised_checkpoints(scheduler):
    from dlpatch.engines.shared.quantised.load import packing_of

    layer = load(scheduler, checkpoint("awq_moe"), "float16").model.layers[1]
    for module in (layer.self_attn.qkv_proj, layer.mlp.experts):
        assert packing_of(module), "no layer is packed"
        assert not any(parameter.numel() for parameter in module.parameters(recurse=False))


@fails_with("Succeeded to update")
def update_whole_layers(scheduler):
    updater = _updater(scheduler)
    with TemporaryDirectory() as folder:
        for path, expected in (
            (without_scales(checkpoint("awq"), folder), "shape of model.layers.0.self_attn.o_proj.scales"),
            (checkpoint("gptq"), "its settings are not those"),
        ):
            succeeded, message = updater.update_weights_from_disk(path, "auto")
            assert not succeeded and expected in message, message
    assert updater.update_weights_from_disk(checkpoint("awq"), "auto")[0]


@fails_with("DID NOT RAISE")
def refuse_partial_layers(scheduler):
    from dlpatch.errors import CheckpointError

    updater, name = _updater(scheduler), "model.layers.0.mlp.down_proj.scales"
    updater.get_model().load_weights([(name, load_file(f"{checkpoint('awq')}/model.safetensors")[name])])
    with pytest.raises(
        CheckpointError, match=r"only some of the tensors of model\.layers\.0\.mlp\.down_proj"
    ):
        updater.end_weight_update(run_post_load=False)
