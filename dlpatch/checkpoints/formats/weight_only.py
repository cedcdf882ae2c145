"""GPTQ and AWQ. Both store integers in 32-bit words, with a scale and a zero point for each group."""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil

import torch
from torch import Tensor

from dlpatch.checkpoints.files import FLOATS
from dlpatch.checkpoints.formats.integers import Integers, fields, groups_of
from dlpatch.checkpoints.formats.reader import Reader
from dlpatch.checkpoints.layer import Layer, Stored
from dlpatch.checkpoints.weight import Weight

__all__ = ["Awq", "Gptq"]

#: These say how a checkpoint was calibrated, which modules were skipped, or which kernel a library uses.
_WITHOUT_EFFECT = """
    act_group_aware backend batch_size block_name_to_quantize cache_block_outputs damp_auto_increment
    damp_percent dataset disable_exllama do_fuse exllama_config fuse_max_seq_len lm_head max_input_length meta
    method model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block
    modules_in_block_to_quantize modules_to_fuse modules_to_not_convert pad_token_id static_groups sym
    tokenizer true_sequential use_cuda_fp16 use_exllama
    amp autoround_version data_type enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr nsamples provider scale_dtype seqlen
""".split()  # noqa: SIM905
_SHARED = ("bits", "group_size", "desc_act", "format", "checkpoint_format", "pack_dtype", *_WITHOUT_EFFECT)
#: The field of an AWQ word that holds each of its eight outputs.
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]


def _group_size(stored: Stored, stated: int, width: int, groups: int) -> int:
    size = stated if stated > 0 else width
    if ceil(width / size) != groups:
        stored.reject(f"it has {groups} groups for {width} inputs, and the group size is {stated}", "scales")
    return size


class Gptq(Reader):
    def check_settings(self) -> None:
        self.description.check_keys((*_SHARED, "dynamic"))
        self._layout = str(self.settings.get("checkpoint_format") or self.settings.get("format") or "gptq")
        if self._layout not in ("gptq", "gptq_v2"):
            self.description.refuse(f"the checkpoint_format {self._layout}")
        if (bits := self.settings.get("bits")) not in (4, 8):
            self.description.refuse(f"{bits}-bit GPTQ weights")

    def layer(self, stored: Stored) -> Layer | None:
        if "qweight" not in stored and "qzeros" not in stored:
            return None
        words, out = stored.take("qweight", ["I32"], (None, None))
        groups, _ = stored.take("scales", FLOATS, (None, out))
        # `dynamic` gives some modules other bits and groups, which their shapes show.
        varies, bits = bool(self.settings.get("dynamic")), self.settings["bits"]
        shapes = [(groups, ceil(out * each / 32)) for each in ((4, 8) if varies else (bits,))]
        zero_words = stored.take("qzeros", ["I32"], *shapes)
        bits = (4, 8)[shapes.index((zero_words[0], zero_words[1]))] if varies else bits
        width = words * 32 // bits
        stated = width // groups if varies else self.settings.get("group_size", -1)
        size, op = _group_size(stored, stated, width, groups), Integers(bits).op
        if "g_idx" in stored or (self.settings.get("desc_act") and groups > 1 and not varies):
            stored.take("g_idx", ["I32", "I64"], (width,))

        def unpack(tensors: Mapping[str, Tensor]) -> Weight:
            group_of = tensors.get("g_idx")
            if group_of is None or torch.equal(group_of.long(), torch.arange(width) // size):
                group_of = groups_of(width, size)
            elif group_of.min() < 0 or group_of.max() >= groups:
                stored.reject(f"its g_idx names other groups than the {groups} that it has", "g_idx")
            values, zeros = fields(tensors["qweight"].T, bits), self._zeros(tensors["qzeros"], bits)
            group_of = None if group_of is None else group_of.long()
            return Weight(op, values, tensors["scales"].T.float(), zeros[:, :out].T, group_of=group_of)

        return Layer(stored, op, (out, width), unpack)

    def _zeros(self, words: Tensor, bits: int) -> Tensor:
        if self._layout == "gptq_v2":
            return fields(words, bits)
        # The first format stores them less one. GPTQModel subtracts from whole words, so a zero borrows.
        if "gptqmodel" in str(self.settings.get("meta")).lower():
            return fields(words + (0x11111111 if bits == 4 else 0x01010101), bits)
        return (fields(words, bits) + 1) & ((1 << bits) - 1)


def _awq_outputs(words: Tensor) -> Tensor:
    """Turns [n, out / 8] into [out, n]. The words are transposed, since they are fewer than the values."""
    words = words.T.contiguous()
    outputs = [(words >> 4 * field).to(torch.uint8) for field in _AWQ_FIELDS]
    return torch.stack(outputs, 1).bitwise_and_(15).flatten(0, 1)


class Awq(Reader):
    def check_settings(self) -> None:
        settings = self.settings
        self.description.check_keys((*_SHARED, "w_bit", "q_group_size", "zero_point", "version"))
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            self.description.refuse(f"{bits}-bit AWQ weights")
        for key in ("version", "format", "checkpoint_format"):
            if (layout := str(settings.get(key) or "gemm").lower()) != "gemm":
                self.description.refuse(f"AWQ weights in the {layout} layout")

    def layer(self, stored: Stored) -> Layer | None:
        if "qweight" not in stored and "qzeros" not in stored:
            return None
        width, words = stored.take("qweight", ["I32"], (None, None))
        groups, out = stored.take("scales", FLOATS, (None, 8 * words))
        stored.take("qzeros", ["I32"], (groups, words))
        stated = self.settings.get("group_size", self.settings.get("q_group_size", -1))
        size, op = _group_size(stored, stated, width, groups), Integers(4).op

        def unpack(tensors: Mapping[str, Tensor]) -> Weight:
            values, zeros = _awq_outputs(tensors["qweight"]), _awq_outputs(tensors["qzeros"])
            return Weight(op, values, tensors["scales"].T.float(), zeros, group_of=groups_of(width, size))

        return Layer(stored, op, (out, width), unpack)
