"""DeepSeek-V4, with a window, runs of 4 tokens that an indexer chooses, and runs of 128."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS, since, small

pytestmark = [pytest.mark.long, since("0.36")]
# The second prompt's answer ends a run of 128, and the third has more runs of 4 than the indexer takes.
PROMPTS = [random_prompt(length, "runs") for length in (1, 120, 300)]


def options(target, ranks=1, **arguments):
    arguments |= {"tokenizer_mode": "hf", "disable_log_stats": False, "num_gpu_blocks_override": 24}
    environment = IN_PROCESS if ranks == 1 else {}
    return small(target, "deepseek_v4", ranks=ranks, engine_arguments=arguments, environment=environment)


def edited(folder, edit, **fields):
    """Returns a copy of the checkpoint, after `edit` has changed its tensors."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(checkpoint("deepseek_v4"), folder)
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(
        {name: x.clone() for name, x in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    Path(folder, "config.json").write_text(
        json.dumps(json.loads(Path(folder, "config.json").read_text()) | fields)
    )
    return str(folder)


@pytest.fixture
def engine(target):
    return target.shared(target.offline, options(target))


def test_decode_ends_runs_in_graphs(target, engine):
    situations.generate(engine, PROMPTS, [20] * 3)
    assert {"pool_tokens", "partial_attention", "index_top_k", "hyper_mix"} <= engine.observed.ops()
    assert (GRAPH not in engine.observed.fallbacks()) == target.decodes_in_graphs


@pytest.mark.parametrize("situation", ["batched", "long_prefix", "cached_prefills_in_a_crowd"])
def test_situations(engine, situation):
    getattr(situations, situation)(engine)


def test_preemption(engine):
    situations.preemption(engine, sequences=10)


def test_two_ranks(target):
    with target.offline(options(target, ranks=2)) as engine:
        situations.generate(engine, PROMPTS, [10] * 3)


def turn_layers_down(weights):
    """Makes the next token depend mostly on the last one."""
    weights |= {name: x * 0.02 for name, x in weights.items() if re.search(r"(wo_b|w2)\.weight", name)}


def add_drafter(weights):
    import torch

    turn_layers_down(weights)
    own = {name.removeprefix("layers.2."): x for name, x in weights.items() if name.startswith("layers.2.")}
    own = {name: x for name, x in own.items() if "compressor" not in name}
    own |= {name: x for name, x in weights.items() if name.startswith(("hc_head", "norm."))}
    ones = torch.ones_like(weights["norm.weight"])
    own |= {
        "enorm.weight": ones,
        "hnorm.weight": ones,
        "e_proj.weight": ones.diag(),
        "h_proj.weight": ones.diag() / 20,
    }
    weights |= {f"mtp.0.{name}": x for name, x in own.items()}


def test_mtp(target, tmp_path):
    plain, drafting = edited(tmp_path / "a", turn_layers_down), edited(tmp_path / "b", add_drafter)
    start = options(target, speculative_config={"method": "mtp", "num_speculative_tokens": 2})
    with target.offline(replace(start, model=drafting)) as engine:
        compare.assert_all_greedy(plain, situations.answer(engine, PROMPTS, [30] * 3, 3), engine.dtype)
        counters = engine.run(in_engine.counters)
    drafted, accepted = (counters[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted"))
    assert 0.15 * drafted < accepted < drafted


def as_published(weights, keeps_floats):
    """Rounds the experts to FP4 and the other projections to FP8, with scales that are powers of two."""
    import torch

    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if re.search(r"(attn\.w\w+|indexer\.wq_b|\.w\d)\.weight", name)]:
        is_fp4, (out, width) = ".experts." in name, weights[name].shape
        rows, columns = (1, 32) if is_fp4 else (128, 128)
        blocks = weights[name].float().view(out // rows, rows, width // columns, columns)
        scale = (blocks.abs().amax((1, 3), keepdim=True) / (6 if is_fp4 else 448)).log2().ceil().exp2()
        if is_fp4:
            codes = ((blocks / scale).abs()[..., None] - grid).abs().argmin(-1)
            values, codes = grid[codes] * blocks.sign(), (codes + 8 * (blocks < 0)).view(out, -1, 2)
            stored = (codes[..., 0] + 16 * codes[..., 1]).to(torch.uint8).view(torch.int8)
        else:
            values = stored = (blocks / scale).to(torch.float8_e4m3fn)
        if keeps_floats:
            weights[name] = (values.float() * scale).view(out, width).bfloat16()
        else:
            weights[name] = stored.view(out, -1)
            weights[name.replace(".weight", ".scale")] = scale[:, 0, :, 0].to(torch.float8_e8m0fnu)


def test_the_published_formats(target, tmp_path):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
    fields = {"expert_dtype": "fp4", "quantization_config": settings | {"weight_block_size": [128, 128]}}
    plain = edited(tmp_path / "a", lambda weights: as_published(weights, True))
    packed = edited(tmp_path / "b", lambda weights: as_published(weights, False), **fields)
    with target.offline(replace(options(target), model=packed)) as engine:
        compare.assert_all_greedy(plain, situations.answer(engine, PROMPTS, [10] * 3, 3), engine.dtype)
        assert "quantised_clamped_experts" in engine.observed.ops() or not target.is_host
