"""Tiny checkpoints in every quantised format, laid out as the makers' tools lay them out.

    folder = checkpoint("modelslim_moe")            # any name in QUANTISED, in float16
    folder = checkpoint("modelslim_moe:bfloat16")
    compare.assert_all_greedy(folder, answers, QUANTISED["modelslim_moe"].precision("bfloat16"))

`reference` and `compare` take such a folder as they take any other, and then do the checkpoint's own
arithmetic. `arithmetic.read(folder)` gives that arithmetic layer by layer, and needs only torch.
`checkpoint("NAME_dequantised")` is a float32 model with the weights that NAME stands for.

For another checkpoint, change a recipe: `custom_checkpoint("name", *replace(recipe, model=...)(dtype))`.
Two ranks can split every model here.
"""

from functools import partial

from tests.engines.harness.models import architectures
from tests.engines.harness.models.architectures import llama, qwen2, qwen3
from tests.engines.harness.models.quantised import modelslim as slim
from tests.engines.harness.models.quantised.compressed_tensors import CompressedTensors
from tests.engines.harness.models.quantised.modelslim import ModelSlim
from tests.engines.harness.models.quantised.recipe import Recipe
from tests.engines.harness.models.quantised.schemes import Scheme
from tests.engines.harness.models.quantised.small_formats import Awq, Fp8, Gptq, SmoothQuant

# Experts this wide give each of two ranks a whole group or block.
qwen3_moe, mixtral, deepseek_v3, deepseek_mtp = (
    partial(make, inner=256)
    for make in (
        architectures.qwen3_moe,
        architectures.mixtral,
        architectures.deepseek_v3,
        architectures.deepseek_mtp,
    )
)

DYNAMIC = Scheme(8, inputs="dynamic")
STATIC = Scheme(8, inputs="static")
STATIC_ASYMMETRIC = Scheme(8, inputs="asymmetric")
INT4 = Scheme(4, 128)
INT4_ASYMMETRIC = Scheme(4, 128, symmetric=False)
INT4_REORDERED = Scheme(4, 32, reordered=True)
INT8 = Scheme(8)
INT8_ASYMMETRIC = Scheme(8, 64, symmetric=False)
FP8_TENSOR = Scheme(8, "tensor", "float", inputs="static")
FP8_CHANNEL = Scheme(8, "channel", "float", inputs="dynamic")
FP8_BLOCK = Scheme(8, "block", "float", inputs="dynamic")
MXFP4 = Scheme(4, 32, "mx")
MXFP8 = Scheme(8, 32, "mx", inputs="dynamic")

_EXPERTS = r".*\.experts\..*"
_FIRST_EXPERTS, _SECOND_EXPERTS = (rf".*layers\.{index}\..*\.experts\..*" for index in (0, 1))
_FIRST_ATTENTION, _SECOND_ATTENTION = (rf".*layers\.{index}\.self_attn\..*" for index in (0, 1))
_FIRST_MLP = r".*layers\.0\.mlp\..*"

_MODELSLIM = {
    "modelslim": Recipe(ModelSlim(), qwen2, {".*": slim.W8A8_DYNAMIC}),
    # Biases that the architecture has, on layers that ranks split by outputs and by inputs.
    "modelslim_static": Recipe(ModelSlim(), llama, {".*down_proj": None, ".*": slim.W8A8}),
    "modelslim_smoothed": Recipe(
        ModelSlim(),
        qwen3,
        {_FIRST_ATTENTION: slim.W8A8, _FIRST_MLP: slim.W8A8_MIX, ".*": slim.W8A8_DYNAMIC},
        True,
    ),
    # The parts of each fused layer differ.
    "modelslim_mixed": Recipe(
        ModelSlim(shards=3),
        qwen2,
        {
            r".*0\.self_attn\.[qo]_proj": slim.W8A8,
            r".*0\.self_attn\.k_proj|.*1\.mlp\.up_proj": None,
            r".*0\.mlp\.gate_proj|.*1\.self_attn\.[qk]_proj": slim.W8A8_MIX,
            r".*0\.mlp\.up_proj": slim.W8A16,
            r".*0\.mlp\.down_proj": slim.W8A16_ASYMMETRIC,
            r".*1\.self_attn\.v_proj|.*1\.mlp\.down_proj": slim.W4A8,
            ".*": slim.W8A8_DYNAMIC,
        },
        smoothed=True,
    ),
    "modelslim_w8a16": Recipe(
        ModelSlim(),
        mixtral,
        {_FIRST_EXPERTS: slim.W8A16, _FIRST_ATTENTION: slim.W8A16_ASYMMETRIC, ".*": slim.W8A16_GROUPED},
    ),
    "modelslim_moe": Recipe(
        ModelSlim(shards=2),
        qwen3_moe,
        {_FIRST_EXPERTS: slim.W8A8_DYNAMIC, _SECOND_EXPERTS: slim.W4A8, ".*": slim.W8A8},
        smoothed=True,
    ),
    "modelslim_static_experts": Recipe(
        ModelSlim(), mixtral, {_FIRST_EXPERTS: slim.W8A8_MIX, ".*": slim.W8A8}
    ),
    "modelslim_deepseek": Recipe(
        ModelSlim("calibrator", shards=2),
        deepseek_mtp,
        {
            ".*kv_b_proj": None,
            ".*self_attn.*": slim.W8A8,
            _SECOND_EXPERTS: slim.W4A8_GROUPED,
            ".*": slim.W8A8_DYNAMIC,
        },
    ),
    "modelslim_smoothed_deepseek": Recipe(
        ModelSlim(),
        deepseek_v3,
        {".*kv_b_proj": None, ".*self_attn.*": slim.W8A8, ".*": slim.W8A8_DYNAMIC},
        True,
    ),
    "modelslim_old": Recipe(ModelSlim("old"), qwen2, {".*down_proj": None, ".*": slim.W8A8}, smoothed=True),
    "modelslim_old_w4a8": Recipe(
        ModelSlim("old"), qwen3_moe, {_EXPERTS: slim.W4A8_GROUPED, ".*": slim.W8A8_DYNAMIC}
    ),
    "modelslim_floats": Recipe(
        ModelSlim(), qwen3_moe, {_FIRST_EXPERTS: slim.MXFP4, _FIRST_ATTENTION: slim.FP8, ".*": slim.MXFP8}
    ),
}

_COMPRESSED_TENSORS = {
    "compressed_tensors": Recipe(CompressedTensors(), qwen2, {".*": DYNAMIC}),
    "compressed_tensors_static": Recipe(
        CompressedTensors(),
        llama,
        {_FIRST_ATTENTION: STATIC, _FIRST_MLP: Scheme(8, "tensor", inputs="static"), ".*": STATIC_ASYMMETRIC},
    ),
    "compressed_tensors_moe": Recipe(CompressedTensors(), deepseek_v3, {".*": DYNAMIC}),
    "compressed_tensors_packed": Recipe(
        CompressedTensors(),
        qwen3_moe,
        {
            _FIRST_ATTENTION: INT4_ASYMMETRIC,
            r".*layers\.1\.self_attn\.[qkv]_proj": INT8,
            r".*layers\.1\.self_attn\.o_proj": INT8_ASYMMETRIC,
            _FIRST_EXPERTS: Scheme(8, 128),
            ".*": Scheme(4, 32),
        },
    ),
    "compressed_tensors_actorder": Recipe(CompressedTensors(), qwen2, {".*": INT4_REORDERED}),
    "compressed_tensors_fp8": Recipe(
        CompressedTensors(),
        qwen3_moe,
        {
            _FIRST_ATTENTION: FP8_TENSOR,
            _SECOND_ATTENTION: FP8_BLOCK,
            _FIRST_EXPERTS: MXFP8,
            ".*": FP8_CHANNEL,
        },
    ),
    "mxfp8": Recipe(CompressedTensors(), qwen2, {".*": MXFP8}),
    "mxfp4": Recipe(CompressedTensors(), qwen2, {".*": MXFP4}),
    "mxfp4_moe": Recipe(CompressedTensors(), qwen3_moe, {".*self_attn.*": None, ".*": MXFP4}),
}

QUANTISED = {
    **_MODELSLIM,
    **_COMPRESSED_TENSORS,
    "gptq": Recipe(Gptq(), qwen2, {".*": INT4}),
    "gptq_desc_act": Recipe(Gptq(), llama, {".*": Scheme(4, 32, symmetric=False, reordered=True)}),
    "gptq_v2": Recipe(
        Gptq("gptq_v2"),
        qwen3_moe,
        {_FIRST_ATTENTION: INT8_ASYMMETRIC, r".*layers\.1\.self_attn\.o_proj": None, ".*": INT4_ASYMMETRIC},
    ),
    "gptq_int8": Recipe(Gptq(), mixtral, {".*": INT8}),
    "awq": Recipe(Awq(), qwen2, {".*": INT4_ASYMMETRIC}),
    "awq_moe": Recipe(Awq(), qwen3_moe, {".*mlp.gate": None, ".*": INT4_ASYMMETRIC}),
    "awq_deepseek": Recipe(
        Awq(), deepseek_v3, {".*kv_a_proj_with_mqa": None, ".*": Scheme(4, 64, symmetric=False)}
    ),
    "fp8": Recipe(Fp8(), qwen2, {".*": FP8_BLOCK}),
    "fp8_tensor": Recipe(Fp8(), mixtral, {".*": FP8_TENSOR}),
    "fp8_channel": Recipe(Fp8(), qwen2, {".*": FP8_CHANNEL}),
    "fp8_deepseek": Recipe(Fp8(), deepseek_mtp, {".*": FP8_BLOCK}),
    "smooth_quant": Recipe(SmoothQuant(), qwen2, {".*": DYNAMIC}),
    "smooth_quant_moe": Recipe(SmoothQuant(), qwen3_moe, {".*": DYNAMIC}),
}
