"""Huawei's msmodelslim: its command for version 1.0.0, and its older `Calibrator`."""

import json
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from tests.engines.harness.models.architectures import dense
from tests.engines.harness.models.quantised import QUANTISED, ModelSlim, qwen3, qwen3_moe, slim
from tests.engines.harness.text import decode
from tests.formats.makers import CALIBRATION, cases, linear_layers
from tests.formats.makers import msmodelslim_cache as cache


def _biased_qwen3():
    """Our smoothing also shifts the input of `o_proj`, which the tool's does not."""
    return dense(qwen3()[0] | {"attention_bias": True}, qkv_bias=True, output_bias=True, head_norms=True)


def _changed(name, dtype, **changes):
    """The tool cuts shards by the gigabyte, so it writes one."""
    return replace(QUANTISED[name], **{"format": ModelSlim(), **changes}), dtype


# The older interface mixes int4 with int8 only in DeepSeek's own model class.
_ONLY_EXPERTS = {".*experts.*": slim.W4A8_GROUPED, ".*": None}


CASES = cases(
    "modelslim",
    "modelslim_static",
    "modelslim_static:bfloat16",
    "modelslim_floats:bfloat16",
    "modelslim_old",
    "modelslim_old:bfloat16",
) | {
    "modelslim_moe:bfloat16": _changed("modelslim_moe", "bfloat16", smoothed=False),
    "modelslim_grouped_w4a8:bfloat16": _changed(
        "modelslim_old_w4a8", "bfloat16", format=ModelSlim("calibrator"), plan=_ONLY_EXPERTS
    ),
    "modelslim_old_w4a8:bfloat16": (replace(QUANTISED["modelslim_old_w4a8"], plan=_ONLY_EXPERTS), "bfloat16"),
    # On a CPU, the tool's smoothing and its GPTQ run only a float32 model.
    "modelslim_w8a16:float32": _changed("modelslim_w8a16", "float32", model=qwen3_moe),
    "modelslim_smoothed:float32": _changed("modelslim_smoothed", "float32", model=_biased_qwen3),
    "modelslim_mixed:float32": _changed("modelslim_mixed", "float32", model=_biased_qwen3),
    **cache.CASES,
}

_MODEL_TYPES = {"qwen2": "Qwen2.5-7B-Instruct", "qwen3": "Qwen3-32B", "qwen3_moe": "Qwen3-30B"}
_INPUT_SCOPES = {"W8A8": "per_tensor", "W8A8_MIX": "pd_mix"}


def quantise(recipe, source, output):
    if getattr(recipe.format, "by_head", False):
        cache.quantise_latents(recipe, source, output)
        return
    (_command if recipe.format.writer == "command" else _calibrator)(recipe, source, output)


def _command(recipe, source, output):
    layers = linear_layers(recipe)
    steps = [
        {
            "type": "linear_quant",
            "qconfig": _settings(scheme),
            "include": [name for name in layers if layers[name] == scheme],
        }
        for scheme in recipe.schemes
    ]
    smoothing = {"type": "iter_smooth", "symmetric": False}
    texts, plan = source.parent / "calibration.jsonl", source.parent / "plan.yaml"
    texts.write_text(
        "".join(json.dumps({"inputs_pretokenized": decode(str(source), x)}) + "\n" for x in CALIBRATION)
    )
    spec = {
        "process": [
            *[smoothing] * recipe.smoothed,
            {"type": "group", "configs": steps},
            *cache.steps(recipe),
        ],
        "save": [{"type": "ascendv1_saver", "part_file_size": 4}],
        "dataset": str(texts),
    }
    plan.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": spec}))
    options = {"model_path": source, "save_path": output, "config_path": plan, "device": "cpu"}
    options["model_type"] = _MODEL_TYPES.get(recipe.model()[0]["model_type"], "default")
    command = Path(sysconfig.get_path("scripts"), "msmodelslim")
    subprocess.run([command, "quant", *(f"--{name}={value}" for name, value in options.items())], check=True)


def _settings(scheme):
    def numbers(scope, bits, *, symmetric=True):
        dtype = {"int": f"int{bits}", "float": "fp8_e4m3", "mx": f"mxfp{bits}"}[scheme.kind]
        scope = "per_block" if scheme.kind == "mx" else scope
        return {"scope": scope, "dtype": dtype, "symmetric": symmetric, "method": "minmax"}

    weight = numbers("per_channel", scheme.bits, symmetric=scheme.symmetric)
    if scheme.kind == "int" and scheme.group != "channel":
        weight |= {"scope": "per_group", "ext": {"group_size": scheme.group}}
    if "ext" in weight or not scheme.symmetric:
        weight["method"] = "gptq"
    if not scheme.inputs:
        return {"weight": weight}
    scope = _INPUT_SCOPES.get(scheme.label, "per_token")
    return {"weight": weight, "act": numbers(scope, 8, symmetric=scope == "per_token")}


def _calibrator(recipe, source, output):
    from msmodelslim.pytorch.llm_ptq.anti_outlier import AntiOutlier, AntiOutlierConfig
    from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig

    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto").eval()
    data = [[torch.tensor([tokens]), torch.ones(1, len(tokens), dtype=torch.long)] for tokens in CALIBRATION]
    if recipe.smoothed:
        AntiOutlier(model, calib_data=data, cfg=AntiOutlierConfig(anti_method="m2", dev_type="cpu")).process()
    layers = linear_layers(recipe)
    settings = {"disable_names": [name for name in layers if not layers[name]], "mm_tensor": False}
    if slim.W4A8_GROUPED in recipe.schemes:
        settings |= {"w_bit": 4, "is_lowbit": True, "is_dynamic": True, "open_outlier": False}
        settings["group_size"] = slim.W4A8_GROUPED.group
    calibrator = Calibrator(model, QuantConfig(**settings), calib_data=data, disable_level="L0")
    calibrator.run()
    if recipe.format.old:
        calibrator.save(str(output), save_type=["safe_tensor"])
    else:
        calibrator.save(str(output), save_type=["ascendV1"], part_file_size=4)
    # It leaves these to its caller.
    for path in source.glob("*.json"):
        shutil.copy(path, output)
