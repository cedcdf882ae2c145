"""Shrinks the real configuration of an architecture, and keeps its odd parts.

The defaults of a config class describe a real model. The rules go by the names of fields, so that they hold
for models that do not exist yet. A field that the class derives from others is left for it to derive.
"""

import copy
import dataclasses
import inspect
import re
from pathlib import Path

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.engines.harness.models.tokenizer import SPECIAL_IDS, VOCABULARY_SIZE
from tests.engines.survey.models.exceptions import PUBLISHED, TINY

HEADS, HIDDEN, MOST_LAYERS = 4, 256, 6
HEAD_SIZES = (64, 80, 96, 128, 192, 256, 512)
# The long prompt goes beyond a window, and beyond the length from which a rotary embedding is scaled.
WINDOW, UNSCALED_LENGTH, LENGTH = 24, 64, 512
EXPERT_WIDTH = 128
TOWER_HEADS, TOWER_HEAD_SIZES, TOWER_LAYERS = 2, (64, 72, 80, 96, 128), 2

_HIDDEN = "hidden_size|n_embd|d_model"
_HEADS = r"(swa_)?num_attention_heads|n_heads?|num_heads|(encoder_)?attention_heads"
_LAYERS = "num_hidden_layers|n_layers?|num_layers|depth|encoder_layers"
_WIDTHS = r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)"

# Each table gives the new value, or a function of the real one, for the fields that are set and not zero.
_TOKENS = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY_SIZE,
    r"eos_token_id": SPECIAL_IDS["<|im_end|>"],
    r"image_(token_id|token_index|patch_id)": SPECIAL_IDS["<|image_pad|>"],
    r"video_token_(id|index)": SPECIAL_IDS["<|video_pad|>"],
    r"(vision_start|image_start|boi)_token_(id|index)": SPECIAL_IDS["<|vision_start|>"],
    r"(vision_end|image_end|eoi)_token_(id|index)": SPECIAL_IDS["<|vision_end|>"],
    r"\w+_token_(id|index)|im_\w+_id": SPECIAL_IDS["<|endoftext|>"],
}
_DECODER = {
    _HEADS: HEADS,
    r"swa_num_key_value_heads": HEADS // 2,
    r"(mamba_n|mamba_num|linear_num\w*)_heads": lambda real: max(2, real // 8),
    r"moe_(intermediate|hidden)_size|expert_(ffn_hidden_size|hidden_dim)": EXPERT_WIDTH,
    _WIDTHS: 2 * EXPERT_WIDTH,
    r"(q|o)_lora_rank": 128,
    r"max_position_embeddings|n_positions|max_seq_len": LENGTH,
    r"original_max_position_embeddings": UNSCALED_LENGTH,
    r"sliding_window(_size)?|local_attention|attention_chunk_size": WINDOW,
    r"floor_scale|log_scaling_n_floor": WINDOW,
    r"index_topk|indexer_budget": 32,
    r"num_experts_per_tok|moe_k|moe_top_?k|top_k_experts": lambda real: min(real, 3),
    r"first_k_dense_replace|num_dense_layers": 1,
    r"n_group": lambda real: min(real, 4),
    r"topk_group": lambda real: min(real, 2),
    r"zero_expert_num": 4,
    # A default that changes nothing would hide an engine that ignores the field.
    r"attention_multiplier": lambda real: 0.05 if real == 1 else real,
    r"\w+_multiplier|logits_scaling|\w*scaling_factor|route_scale": lambda real: 1.5 if real == 1 else real,
    r"query_pre_attn_scalar": 144,
}
# Some published checkpoints of each family that has such a field switch it on.
_SWITCHED_ON = {
    r"use_qk_norm|qk_layernorm|use_qkv_bias|mup_enabled": True,
    r"clip_qkv": 2.0,
}
_TOWER = {
    _HEADS + "|num_key_value_heads": TOWER_HEADS,
    _LAYERS + "|num_global_layers|conf_num_hidden_layers": TOWER_LAYERS,
    _WIDTHS: 2 * EXPERT_WIDTH,
    r"deepstack_visual_indexes|fullatt_block_indexes|intermediate_layers_indices": [1],
    r"window_size": lambda real: real // 2,
    r"insert_layer_id": 1,
}


def tiny_config(config_class) -> PreTrainedConfig:
    return _model(config_class, {})


def _model(config_class, inherited):
    """Shrinks a decoder, or a model that holds one beside its towers."""
    given = _defaults(config_class) | inherited | copy.deepcopy(PUBLISHED.get(config_class.model_type, {}))
    real = _make(config_class, given)
    parts = {name: part for name, part in vars(real).items() if isinstance(part, PreTrainedConfig)}
    inner = next((name for name in ("text_config", "thinker_config") if name in parts), None)
    if not inner:
        return _decoder(config_class, given, real)

    passed_on = _inherited(parts[inner])
    if "tie_word_embeddings" in given:
        passed_on["tie_word_embeddings"] = given["tie_word_embeddings"]
    decoder = _model(type(parts.pop(inner)), passed_on)
    if not decoder.model_type.endswith("_text") and decoder.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        decoder.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[decoder.model_type]]
    hidden = decoder.get_text_config().hidden_size
    fields = _apply(_TOKENS | _joints(hidden) | {"insert_layer_id": 1}, given)
    fields |= {inner: decoder} | {name: _tower(part, hidden) for name, part in parts.items()}
    return _make(config_class, fields | TINY.get(config_class.model_type, {}))


def _decoder(config_class, given, real):
    fields = _apply(_TOKENS | _expert_rules(given) | _DECODER, given) | _head_sizes(given)
    fields |= {"bos_token_id": SPECIAL_IDS["<|endoftext|>"], "eos_token_id": SPECIAL_IDS["<|im_end|>"]}
    for pattern, value in _SWITCHED_ON.items():
        fields |= dict.fromkeys(_named(pattern, given), value)
    if rotary := vars(real).get("rope_parameters"):
        fields |= _rotary(config_class, copy.deepcopy(rotary))
    exceptions = TINY.get(config_class.model_type, {})

    # The fewest layers among which every kind of layer occurs.
    candidates = [
        _make(config_class, fields | dict.fromkeys(_named(_LAYERS, given), count) | exceptions)
        for count in range(2, MOST_LAYERS + 1)
    ]
    return max(candidates, key=lambda config: len(_kinds_of_layer(config) & _kinds_of_layer(real)))


def _head_sizes(given):
    """Keeps the size of a head, and whether the heads together are as wide as the model."""
    hidden, heads = _first(_HIDDEN, given), _first(_HEADS, given)
    if not heads or "kv_lora_rank" in given:
        return dict.fromkeys(_named(_HIDDEN, given), HIDDEN) | dict.fromkeys(
            _named("num_key_value_heads", given), HEADS
        )
    real_size = given.get("head_dim") or hidden // heads
    size = real_size if real_size in HEAD_SIZES else 128
    is_as_wide = not given.get("head_dim") or heads * real_size == hidden
    fields = dict.fromkeys(_named(_HIDDEN, given), HEADS * size if is_as_wide else HIDDEN + 64)
    if "head_dim" in given:
        fields["head_dim"] = size
    if "num_key_value_heads" in given:
        fields["num_key_value_heads"] = min(given["num_key_value_heads"] or HEADS, HEADS // 2)
    return fields


def _expert_rules(given):
    """Returns the rules that depend on other fields."""
    count = 16 if (given.get("n_group") or 1) > 1 else 8
    routed = given.get("moe_intermediate_size")
    return {
        r"num_experts|num_local_experts|n_routed_experts|moe_num_experts": count,
        r"\w*shared?_\w*(intermediate_size|dim)": lambda real: EXPERT_WIDTH * (1 if real == routed else 2),
    }


def _rotary(config_class, parameters):
    nested = [value for value in parameters.values() if isinstance(value, dict)]
    fields = {"rope_parameters": parameters}
    for one in nested or [parameters]:
        if one.get("rope_theta") == 10_000:
            one["rope_theta"] = 40_000.0
        if "original_max_position_embeddings" in one:
            one["original_max_position_embeddings"] = UNSCALED_LENGTH
        if one.get("rope_type") == "yarn":
            fields["max_position_embeddings"] = int(UNSCALED_LENGTH * one["factor"])
            one.pop("max_position_embeddings", None)
        if sections := _default_sections(config_class):
            one.setdefault("mrope_section", sections)
    return fields


def _default_sections(config_class):
    """Published configs state the sections of a multimodal rotary. The default stands in the model's code."""
    sources = Path(inspect.getfile(config_class)).parent.glob("modeling_*.py")
    found = re.search(r'"mrope_section", \[([\d, ]+)\]', "".join(path.read_text() for path in sources))
    return found and [int(size) for size in found[1].split(",")]


def _kinds_of_layer(config):
    count = _first(_LAYERS, vars(config))
    lists = {name: value for name, value in vars(config).items() if isinstance(value, list)}
    return {(name, repr(kind)) for name, value in lists.items() if len(value) == count for kind in value}


def _tower(real, text_hidden):
    given = _defaults(type(real)) | _inherited(real) | PUBLISHED.get(real.model_type, {})
    fields = _apply(_TOKENS | _TOWER | _joints(text_hidden), given)
    # Where a tower has both, `embed_dim` is its width and `hidden_size` that of its output.
    width = "embed_dim" if given.get("embed_dim") else next(iter(_named(_HIDDEN, given)), None)
    if width and (heads := _first(_HEADS, given)):
        size = given.get("head_dim") or given[width] // heads
        fields[width] = TOWER_HEADS * (size if size in TOWER_HEAD_SIZES else 80)
    return _make(type(real), fields | TINY.get(real.model_type, {}))


def _joints(text_hidden):
    """Returns the rule for the layers between a tower and the decoder."""
    sizes = (
        r"\w*(hidden_size|intermediate_size|hidden_dim|embed_dim|put_dim|out_dim|proj_dims|projection_dim)"
    )
    return {sizes: text_hidden}


def _apply(rules, given):
    """Returns the fields after the rules. The first rule that matches a field counts."""
    fields = dict(given)
    for name, real in given.items():
        matching = [rule for pattern, rule in rules.items() if re.fullmatch(pattern, name)]
        if real and matching:
            fields[name] = matching[0](real) if callable(matching[0]) else matching[0]
    return fields


def _defaults(config_class):
    own = {field.name for field in dataclasses.fields(config_class)} - set(
        PreTrainedConfig.__dataclass_fields__
    )
    return {
        field.name: field.default
        for field in dataclasses.fields(config_class)
        if field.name in own and field.default is not dataclasses.MISSING
    }


def _inherited(part):
    """Returns the fields in which a model's default for a part differs from that of the part's class."""
    plain, layers = vars(type(part)()), _first(_LAYERS, vars(part))
    return {
        name: value
        for name, value in vars(part).items()
        if name in _defaults(type(part))
        and value != plain.get(name)
        and not (isinstance(value, list) and len(value) == layers)
    }


def _make(config_class, fields):
    config = config_class(**copy.deepcopy(fields))
    # A class takes in older spellings and drops them. Published files have them, and engines read them.
    for name in fields.keys() - _defaults(config_class).keys():
        if name not in vars(config) and name not in config.attribute_map:
            setattr(config, name, fields[name])
    return config


def _named(pattern, fields):
    return [name for name in fields if re.fullmatch(pattern, name)]


def _first(pattern, fields):
    return next((fields[name] for name in _named(pattern, fields)), None)
