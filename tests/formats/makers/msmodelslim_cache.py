"""msmodelslim's two kinds of int8 cache.

Its adapter for DeepSeek needs that model's remote code. So the latent goes through the tool's processor and
saver, with an adapter that puts the observers into transformers' model.
"""

from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

from tests.engines.harness.models.quantised import slim
from tests.engines.harness.models.quantised.int8_cache import INT8_CACHES, Int8Cache
from tests.formats.makers import CALIBRATION

_DYNAMIC = {".*": slim.W8A8_DYNAMIC}
CASES = {
    "cache_by_channel:bfloat16": (replace(INT8_CACHES["by_channel"], plan=_DYNAMIC), "bfloat16"),
    "cache_of_latents:bfloat16": (INT8_CACHES["latent_in_one_layer"], "bfloat16"),
}


def steps(recipe):
    """Returns what the tool's command needs in its plan for the recipe's cache."""
    numbers = {"scope": "per_channel", "dtype": "int8", "symmetric": False, "method": "minmax"}
    return [{"type": "dynamic_cache", "qconfig": numbers, "include": ["*"]}] * isinstance(
        recipe.format, Int8Cache
    )


def quantise_latents(recipe, source, output):
    from msmodelslim.core.base.protocol import BatchProcessRequest
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
    from msmodelslim.model import IModel
    from msmodelslim.processor.quant.fa3.interface import FA3QuantAdapterInterface, FA3QuantPlaceHolder
    from msmodelslim.processor.quant.fa3.processor import FA3QuantProcessor, FA3QuantProcessorConfig

    class Adapter(FA3QuantAdapterInterface, IModel):
        model_path, model_type, trust_remote_code = source, "deepseek_v3", False

        def inject_fa3_placeholders(self, root_name, root_module, should_inject):
            for name, layer in list(root_module.named_modules()):
                if name.endswith("self_attn") and should_inject(name):
                    layer.fa_q, layer.fa_k, layer.fa_v = (FA3QuantPlaceHolder(ratio=1.0) for _ in "qkv")
                    layer.kv_a_layernorm.register_forward_hook(
                        lambda _, __, x, layer=layer: observe(layer, x)
                    )

    def observe(layer, latent):
        # The query has the latent's width, and its scales have no effect.
        layer.fa_q(latent[:, None].expand(-1, layer.num_heads, -1, -1))
        layer.fa_v(latent[:, None])
        return layer.fa_k(latent[:, None])[:, 0]

    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto").eval()
    for gate in (module for module in model.modules() if hasattr(module, "e_score_correction_bias")):
        # In the remote code it is a parameter, and the tool saves no buffer.
        gate.e_score_correction_bias = torch.nn.Parameter(gate.e_score_correction_bias.float())
    settings = FA3QuantProcessorConfig(exclude=[f"model.layers.{n}.*" for n in recipe.format.without])
    processor, request = FA3QuantProcessor(model, settings, Adapter()), BatchProcessRequest("", model)
    output.mkdir()
    with torch.no_grad():
        processor.preprocess(request)
        for tokens in CALIBRATION:
            model(torch.tensor([tokens]))
        processor.postprocess(request)
        saver = AscendV1Saver(model, AscendV1Config(save_directory=str(output)), Adapter())
        saver.pre_run()
        saver.post_run()
