"""For each patch, by its name, a check on the real engine that passes with it and fails without it."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.engines.harness.models import checkpoint
from tests.engines.sglang_tests.rig.bench import drain, step, submit


def _runner(scheduler):
    return scheduler.tp_worker.model_runner


def _fresh(function):
    """What a cached function would answer now."""
    getattr(function, "cache_clear", lambda: None)()
    try:
        return function()
    finally:
        getattr(function, "cache_clear", lambda: None)()


def _never_compiles(call):
    with torch.compiler.set_stance("fail_on_recompile"):
        return call()


def torchvision_schemas(scheduler):
    script = "import dlpatch, sglang, torchvision.transforms"
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def offer_platform(scheduler):
    from sglang.srt import platforms

    assert platforms._resolve_platform().is_out_of_tree()
    with (
        mock.patch.dict(os.environ, SGLANG_PLUGINS="another"),
        pytest.raises(Exception, match="SGLANG_PLUGINS"),
    ):
        platforms._resolve_platform()


offer_early_platform = offer_platform


def refuse_models(scheduler):
    from sglang.srt.server_args import ServerArgs

    with pytest.raises(Exception, match="SGLang: Qwen2-VL"):
        ServerArgs(model_path=checkpoint("qwen2_vl")).resolve_once()


def refuse_options(scheduler):
    from sglang.srt.server_args import ServerArgs

    with pytest.raises(Exception, match="SGLang: Pipeline parallelism"):
        ServerArgs(model_path=scheduler.model_config.model_path, pp_size=2).resolve_once()


def no_cuda_backend(scheduler):
    from sglang.srt import utils

    with mock.patch("torch.cuda.is_available", lambda: True), mock.patch("torch.version.cuda", "13.0"):
        assert not _fresh(utils.is_cuda)


def platform_device(scheduler):
    from sglang.srt import utils

    with mock.patch("torch.cuda.is_available", lambda: True):
        assert _fresh(utils.get_device) == "cpu"


def no_arm_backend(scheduler):
    from sglang.srt import utils

    read_once = mock.patch.dict(utils.cpu_has_amx_support.__globals__, _IS_HOST_CPU_ARM64=True)
    with mock.patch("platform.machine", lambda: "aarch64"), read_once:
        assert not _fresh(utils.is_host_cpu_arm64)


def free_gigabytes(scheduler):
    from sglang.srt import utils

    with mock.patch("dlpatch.vendors.cpu.host.memory", lambda: (3 << 20, 4 << 20)):
        assert utils.get_available_gpu_memory("cpu", 0) == 3 / 1024


def default_cache_size(scheduler):
    from sglang.srt import runtime_context

    from dlpatch.engines.shared import active

    unsized = SimpleNamespace(max_total_tokens=None, mem_fraction_static=None)
    with (
        mock.patch.object(runtime_context, "get_server_args", lambda: unsized),
        mock.patch.object(active.context().device, "default_cache_bytes", lambda: 12345),
    ):
        assert _runner(scheduler).kv_cache_configurator._profile_available_bytes(1) == 12345


def bind_rank(scheduler):
    from sglang.srt.distributed import bootstrap

    from dlpatch.engines.shared import active

    # The groups exist already, which SGLang notices only after the rank is bound.
    with (
        mock.patch.object(active.context().device, "bind") as bind,
        pytest.raises(RuntimeError, match="twice"),
    ):
        bootstrap.init_parallel_runtime(server_args=scheduler.server_args, device="cpu", dist_port=0)
    bind.assert_called_once_with(0, 1)


def no_numa_binding(scheduler):
    from sglang.srt.utils import numa_utils

    numa_utils.init_threads_binding(numa_index=999, world_size=1000)


def group_device(scheduler):
    from sglang.srt.distributed import parallel_state

    from dlpatch.engines.shared import active

    with mock.patch.object(type(active.context().device), "torch_device", torch.device("meta")):
        group = parallel_state.init_world_group([0], 0, "gloo")
    group.destroy()
    assert group.device.type == "meta"


def no_amx_padding(scheduler):
    from sglang.srt.configs import model_config, update_config

    runner = _runner(scheduler)
    config = model_config.ModelConfig(runner.model_config.model_path)
    config.hf_config.intermediate_size = 100
    config = update_config.adjust_config_with_unaligned_cpu_tp(config, runner.load_config, 1)
    assert config.hf_config.intermediate_size == 100


def bind_kernels(scheduler):
    runner = _runner(scheduler)
    with mock.patch.object(runner, "model"):
        runner.load_model()
        assert type(runner.model.model.layers[0].mlp.down_proj.quant_method).__name__ == "KernelLinearMethod"


def decode_graphs(scheduler):
    from dlpatch.vendors.cpu.graph import CpuGraph

    runner = _runner(scheduler)
    with (
        mock.patch.object(runner, "decode_cuda_graph_runner"),
        mock.patch.object(CpuGraph, "replay", autospec=True, side_effect=CpuGraph.replay) as replay,
    ):
        runner.init_cuda_graphs()
        submit(scheduler, "graphs", [11, 12, 13], max_new_tokens=6, ignore_eos=True)
        drain(scheduler)
    assert replay.call_count >= 3


def uncompiled_embedding_mask(scheduler):
    from sglang.srt.layers.vocab_parallel_embedding import get_masked_input_and_mask

    ids, outside = _never_compiles(lambda: get_masked_input_and_mask(torch.tensor([1, 6]), 4, 8, 0, 8, 8))
    assert (ids.tolist(), outside.tolist()) == ([0, 2], [True, False])


def soft_cap_logits(scheduler):
    from sglang.srt.layers import logits_processor

    logits = torch.tensor([[-50.0, 1.0, 50.0]])
    expected = torch.tanh(logits / 30) * 30
    logits_processor.fused_softcap(logits, 30.0)
    torch.testing.assert_close(logits, expected)


def no_triton(scheduler):
    from sglang.srt.model_executor.forward_batch_info import compute_position

    positions, _ = compute_position("dlpatch", torch.tensor([3]), torch.tensor([2]), 2)
    assert positions.tolist() == [3, 4]


def _allocator():
    from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator

    return PagedTokenToKVPoolAllocator(12, 4, torch.float32, "cpu", None, False)


def allocate_extend(scheduler):
    def allocate(prefixes, totals, last_slots):
        prefixes, totals = torch.tensor(prefixes), torch.tensor(totals)
        new = int((totals - prefixes).sum())
        return _allocator().alloc_extend(prefixes, prefixes, totals, totals, torch.tensor(last_slots), new)

    assert allocate([0, 3], [2, 5], [-1, 42]).tolist() == [4, 5, 43, 8]
    assert allocate([0], [13], [-1]) is None


def allocate_decode(scheduler):
    totals = torch.tensor([5, 3, 9])
    assert _allocator().alloc_decode(totals, totals, torch.tensor([43, 61, 83])).tolist() == [4, 62, 8]


_PROBABILITIES = torch.linspace(0, 1, 50).softmax(0).expand(20, -1)
_SEEDS, _POSITIONS = torch.arange(20), torch.full((20,), 3)


def draw_seeded(scheduler):
    from sglang.srt.layers.sampler import sampling_from_probs_torch

    def draw():
        return sampling_from_probs_torch(_PROBABILITIES.clone(), _SEEDS, _POSITIONS).tolist()

    assert _never_compiles(draw) == draw() and len(set(draw())) > 5


def draw_seeded_by_token(scheduler):
    from sglang.srt.layers import sampler

    keep_all = (torch.full((20,), 50), torch.ones(20), torch.zeros(20), True)
    truncated = sampler.top_k_top_p_min_p_sampling_from_probs_torch(
        _PROBABILITIES.clone(), *keep_all, _SEEDS, _POSITIONS
    )
    assert (
        truncated.tolist() == sampler.sampling_from_probs_torch(_PROBABILITIES, _SEEDS, _POSITIONS).tolist()
    )


def _sample(scheduler, name, seed):
    options = {"temperature": 5, "max_new_tokens": 12, "ignore_eos": True}
    return submit(scheduler, name, [11, 12, 13], sampling_seed=seed, **options)


def honour_seeds(scheduler):
    first, second = (_sample(scheduler, name, seed=5) for name in ("first", "second"))
    drain(scheduler)
    assert first.output_ids == second.output_ids


def merge_seeds(scheduler):
    alone = _sample(scheduler, "alone", seed=5)
    drain(scheduler)
    _sample(scheduler, "unseeded", seed=None)
    step(scheduler)
    joining = _sample(scheduler, "joining", seed=5)
    drain(scheduler)
    assert joining.output_ids == alone.output_ids


def uncompiled_repetition_penalty(scheduler):
    names = ("sglang.srt.sampling.penalties", "sglang.srt.sampling.penaltylib.repetition_penalty")
    (module,) = (sys.modules[name] for name in names if name in sys.modules)
    logits = torch.tensor([[4.0, -4.0]])
    _never_compiles(lambda: module.apply_scaling_penalties(logits, torch.tensor([[2.0, 2.0]])))
    assert logits.tolist() == [[2.0, -8.0]]


def _assert_masks(apply):
    words = torch.tensor([[-(1 << 31) + 2, 1]], dtype=torch.int32)
    # No release of SGLang knows this device.
    apply(torch.zeros(1, 40, device="meta"), words.to("meta"))
    logits = torch.zeros(1, 40)
    apply(logits, words)
    assert logits[0].isfinite().nonzero().flatten().tolist() == [1, 31, 32]


def mask_by_grammar(scheduler):
    from sglang.srt.constrained.xgrammar_backend import XGrammarGrammar

    _assert_masks(lambda *arguments: XGrammarGrammar.apply_vocab_mask(None, *arguments))


def mask_by_backend(scheduler):
    from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend

    _assert_masks(XGrammarGrammarBackend.apply_vocab_mask)
