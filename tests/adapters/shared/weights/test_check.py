"""A load is refused if it drops a tensor or leaves a parameter unset, however the loader works."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from dlpatch.engines.shared.weights import marks
from dlpatch.engines.shared.weights.check import WeightCheck
from dlpatch.errors import UnsupportedError

LAYER = "model.layers.0"
SHAPES = {
    "model.embed_tokens.weight": (10, 8),
    f"{LAYER}.qkv.weight": (12, 8),
    f"{LAYER}.experts.weight": (3, 4, 8),
    f"{LAYER}.norm.weight": (8,),
    f"{LAYER}.gain": (1,),
    "lm_head.weight": (10, 8),
}


def build(shapes=SHAPES, dtype=torch.float32):
    model = nn.Module()
    for name, shape in shapes.items():
        module, (*path, leaf) = model, name.split(".")
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False))
    return model


def checkpoint(*left_out, **more):
    shapes = {name: shape for name, shape in SHAPES.items() if "qkv" not in name and "experts" not in name}
    shapes |= {
        f"{LAYER}.{part}.weight": (4, 8) for part in ("q", "k", "v", *(f"experts.{n}" for n in range(3)))
    }
    return {name: torch.randn(shape) for name, shape in shapes.items() if name not in left_out} | more


def place(model, name, tensor):
    """Loads a tensor as the engines do, and drops it without a word if it has no place."""
    parameters, part = dict(model.named_parameters()), name.split(".")[-2]
    if part in ("q", "k", "v"):
        parameters[f"{LAYER}.qkv.weight"].data.narrow(0, 4 * "qkv".index(part), 4).copy_(tensor[:4])
    elif ".experts." in name:
        if int(part) < 3:
            parameters[f"{LAYER}.experts.weight"].data[int(part)] = tensor.T.contiguous().T
    elif name in parameters and tensor.numel() == 1:
        parameters[name].data.fill_(tensor.item())
    elif name in parameters:
        parameters[name].data.copy_(tensor.double())
    else:
        assert tensor.shape == tensor.clone().detach().size()


def load(tensors, model=None, put=place, config=None, **options):
    model = model or build()
    check = WeightCheck(model, SimpleNamespace(**config or {}), **options)
    with check.loading():
        for name, tensor in check.watch(tensors.items()):
            put(model, name, tensor)
    return model


def refusal(*arguments, **options):
    with pytest.raises(UnsupportedError) as raised:
        load(*arguments, **options)
    return str(raised.value)


def test_a_whole_checkpoint_loads_unchanged():
    tensors = checkpoint()
    model = load(tensors)
    assert torch.equal(model.get_parameter(f"{LAYER}.qkv.weight")[4:8], tensors[f"{LAYER}.k.weight"])
    assert all(type(tensor) is torch.Tensor for tensor in tensors.values())


@pytest.mark.parametrize(
    ("left_out", "named"),
    [
        ("lm_head.weight", "lm_head.weight"),
        (f"{LAYER}.q.weight", f"{LAYER}.qkv.weight[0:4]"),
        (f"{LAYER}.v.weight", f"{LAYER}.qkv.weight[8:12]"),
        (f"{LAYER}.experts.1.weight", f"{LAYER}.experts.weight[1]"),
        (f"{LAYER}.norm.weight", f"{LAYER}.norm.weight"),
        (f"{LAYER}.gain", f"{LAYER}.gain"),
    ],
)
def test_a_missing_tensor_is_named(left_out, named):
    assert f"no values for these parameters: {named}. The answers" in refusal(checkpoint(left_out))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.uint8, torch.int32])
def test_marks_show_unwritten_columns_in_any_dtype(dtype):
    parameter = torch.zeros(16, 48, dtype=dtype)
    marks.mark(parameter)
    parameter[:, :16] = parameter[:, 32:] = 1
    assert marks.unwritten_part(parameter) == "[:, 16:32]"
    parameter[:, 16:32] = 0
    assert marks.unwritten_part(parameter) is None


def test_quantised_values_are_not_taken_for_marks():
    assert marks.unwritten_part(torch.randint(-128, 128, (4096, 512), dtype=torch.int8)) is None


@pytest.mark.parametrize(
    "name", [f"{LAYER}.norm.bias", f"{LAYER}.q_norm.weight", f"{LAYER}.experts.3.weight"]
)
def test_a_tensor_that_is_only_looked_at_and_copied_is_named(name):
    assert f"tensors of the checkpoint: {name}. The answers" in refusal(checkpoint(**{name: torch.ones(8)}))


def test_a_tensor_of_which_only_a_part_is_read_is_named():
    message = refusal(checkpoint(**{f"{LAYER}.k.weight": torch.ones(6, 8)}))
    assert f"larger than the model's parameters: {LAYER}.k.weight of shape [6, 8]." in message


def test_the_loaders_own_error_gets_the_tensors_name():
    message = refusal(checkpoint(**{"lm_head.weight": torch.ones(11, 8)}))
    assert "no place for the checkpoint's tensor lm_head.weight of shape [11, 8] (RuntimeError" in message


def test_floats_are_not_cut_down_to_int8():
    model = build({"a.weight": (8, 8)}, torch.int8)
    assert "a.weight is quantised, but the tensor holds" in refusal({"a.weight": torch.randn(8, 8)}, model)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (f"{LAYER}.self_attn.rotary_emb.inv_freq", torch.ones(4)),
        (f"{LAYER}.attn.bias", torch.ones(1, 1, 8, 8)),
        (f"{LAYER}.attn.masked_bias", torch.tensor(-1e4)),
        (f"{LAYER}.self_attn.k_scale", torch.tensor(0.1)),
        (f"{LAYER}.o_proj.bias", torch.zeros(8)),
        ("mtp.layers.0.norm.weight", torch.ones(8)),
        ("v_head.summary.weight", torch.ones(8)),
        ("visual.blocks.7.norm.weight", torch.ones(8)),
    ],
)
def test_a_harmless_tensor_may_stay_unused(name, tensor):
    load(checkpoint(**{name: tensor}))


def test_what_transformers_ignores_may_stay_unused(monkeypatch):
    class Acme(nn.Module):
        _keys_to_ignore_on_load_unexpected = (r"^legacy\.",)

        def __init__(self, config):
            super().__init__()
            self.inner = nn.Module()
            self.inner._keys_to_ignore_on_load_unexpected = [config.ignored]

    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(Acme=Acme))
    tensors = checkpoint(**{f"{name}.weight": torch.ones(8) for name in ("legacy", "inner", "other")})
    config = {"architectures": ["Acme"], "ignored": "inner"}
    assert "checkpoint: other.weight. The" in refusal(tensors, config=config)


def test_layers_beyond_the_model_never_reach_the_loader_but_a_towers_do():
    names = ("model.layers.1.norm.weight", "vision_tower.encoder.layers.5.norm.weight")
    check = WeightCheck(build(), None)
    assert [name for name, _ in check.watch((name, torch.ones(8)) for name in names)] == [names[1]]


def test_a_multimodal_model_may_leave_out_whole_parts_but_not_single_tensors():
    shapes, config = SHAPES | {"visual.blocks.0.norm.weight": (8,)}, {"vision_config": {}}
    parts = ("visual.blocks.0.norm", "visual.blocks.1.norm", "talker.norm", "mlp1.0")
    tensors = checkpoint(**{f"{name}.weight": torch.ones(8) for name in parts})
    load(tensors, build(shapes), config=config)
    tensors["visual.blocks.0.q_norm.weight"] = torch.ones(8)
    assert "checkpoint: visual.blocks.0.q_norm.weight. The" in refusal(tensors, build(shapes), config=config)


def test_a_rank_may_skip_the_experts_of_other_ranks(monkeypatch):
    for name, value in (("is_initialized", True), ("get_world_size", 2), ("get_rank", 0)):
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    load(checkpoint(**{f"{LAYER}.experts.3.weight": torch.ones(4, 8), f"{LAYER}.k.weight": torch.ones(8, 8)}))
    assert "experts.3.bias" in refusal(checkpoint(**{f"{LAYER}.experts.3.bias": torch.ones(4)}))


def test_a_head_that_nothing_filled_is_tied_if_the_config_says_so():
    model = load(checkpoint("lm_head.weight"), config={"tie_word_embeddings": True})
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_model_that_always_ties_may_drop_only_a_copy_of_the_embedding():
    shapes, tensors = {name: shape for name, shape in SHAPES.items() if "head" not in name}, checkpoint()
    assert "checkpoint: lm_head.weight." in refusal(tensors, build(shapes))
    load(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].half()}, build(shapes))


def test_a_model_that_does_not_generate_needs_no_head():
    load(checkpoint("lm_head.weight"), generates=False)


def test_a_drafter_answers_only_for_its_own_layer():
    shapes = {"model.layers.1.norm.weight": (8,), "model.layers.1.shared_head.head.weight": (10, 8)}
    names = ("model.layers.0.norm.weight", "model.norm.weight", "model.layers.1.norm.weight")
    tensors = {name: torch.ones(8) for name in (*names, "model.layers.1.embed_tokens.weight")}
    load(tensors, build(shapes), is_drafter=True)
    tensors["model.layers.1.norm.bias"] = torch.ones(8)
    assert "checkpoint: model.layers.1.norm.bias. The" in refusal(tensors, build(shapes), is_drafter=True)


def test_a_drafter_may_number_its_layers_as_the_model_does():
    shapes = {"next.layers.0.norm.weight": (8,)}
    tensors = {name: torch.ones(8) for name in ("model.layers.0.norm.weight", *shapes)}
    load(tensors, build(shapes), is_drafter=True)
    tensors["next.layers.0.norm.bias"] = torch.ones(8)
    assert "checkpoint: next.layers.0.norm.bias. The" in refusal(tensors, build(shapes), is_drafter=True)


def test_tensors_are_followed_into_threads_and_through_fusion():
    model = build({"a.weight": (8, 4)})

    def load_weights(weights):
        first, second, _ = (tensor.clone() for _, tensor in weights)
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: model.a.weight.data.copy_(torch.cat([first, second]))).result()

    model.load_weights = load_weights
    with (
        pytest.raises(UnsupportedError, match=r"checkpoint: z\. The"),
        WeightCheck(model, None).in_load_weights(),
    ):
        model.load_weights([(name, torch.ones(4, 4)) for name in "xyz"])
    assert model.load_weights is load_weights


def test_a_tensor_that_the_model_keeps_is_used_and_plain():
    def keep(model, name, tensor):
        if name == "a.weight":
            model.a.weight.data = tensor
        elif name == "b.weight":
            model.b.weight = nn.Parameter(tensor * 2, requires_grad=False)
        else:
            model.table = tensor.T

    tensors = {name: torch.ones(4, 4) for name in ("a.weight", "b.weight", "table")}
    model = load(tensors, build({"a.weight": (4, 4), "b.weight": (4, 4)}), keep)
    assert type(model.table) is type(model.b.weight + 1) is torch.Tensor
    assert isinstance(model.b.weight, nn.Parameter)
