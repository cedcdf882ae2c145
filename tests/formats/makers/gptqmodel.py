"""GPTQModel."""

import os
from dataclasses import replace

from gptqmodel import GPTQModel, QuantizeConfig
from transformers import AutoConfig

from tests.engines.harness.models.quantised import QUANTISED, qwen2
from tests.formats.makers import CALIBRATION, cases

CASES = cases("gptq", "gptq:bfloat16", "gptq_desc_act", "gptq_v2") | {
    # It would save Mixtral under the names of transformers' modules, not its checkpoint's.
    "gptq_int8": (replace(QUANTISED["gptq_int8"], model=qwen2), "float16")
}


def quantise(recipe, source, output):
    # Its own choice is too few on a machine with two cores.
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"
    wanted = recipe()[0]["quantization_config"]
    settings = {key: wanted.get(key) for key in ("bits", "group_size", "sym", "desc_act", "dynamic")}
    config = QuantizeConfig(
        **settings,
        format=wanted["checkpoint_format"],
        device="cpu",
        offload_to_disk=False,
        act_group_aware=False,
    )
    model = GPTQModel.load(str(source), config, dtype=AutoConfig.from_pretrained(source).dtype)
    model.quantize([{"input_ids": x, "attention_mask": [1] * len(x)} for x in CALIBRATION], batch_size=4)
    model.save(str(output))
