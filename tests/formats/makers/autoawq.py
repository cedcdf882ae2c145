"""AutoAWQ."""

from awq import AutoAWQForCausalLM
from transformers import AutoTokenizer

from tests.formats.makers import CALIBRATION, cases

CASES = cases("awq", "awq:bfloat16", "awq_moe")


def quantise(recipe, source, output):
    model = AutoAWQForCausalLM.from_pretrained(str(source), torch_dtype="auto")
    tokenizer = AutoTokenizer.from_pretrained(source)
    settings = {"zero_point": True, "q_group_size": recipe.plan[".*"].group, "w_bit": 4, "version": "GEMM"}
    settings["modules_to_not_convert"] = recipe()[0]["quantization_config"]["modules_to_not_convert"]
    # Scaling by the weights too would divide by the tiny models' column of zeros.
    search = {"duo_scaling": False, "apply_clip": False}
    model.quantize(tokenizer, settings, calib_data=CALIBRATION[:4], max_calib_seq_len=128, **search)
    model.save_quantized(str(output))
    tokenizer.save_pretrained(output)
