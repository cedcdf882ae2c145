"""SGLang's routes, with the fields of every supported release."""

import ast
import json
import re
from importlib.metadata import distribution

from tests.engines.guarantees.fuzzing import values
from tests.engines.guarantees.fuzzing.client import ADMIN_KEY
from tests.engines.guarantees.fuzzing.dialect import (
    Call,
    Changes,
    Choice,
    Dialect,
    Grammar,
    Invalid,
    Keeps,
    Means,
    Own,
    Refused,
    Route,
)
from tests.engines.guarantees.fuzzing.values import OTHER_WORDS, QUOTED, SCHEMA, TOOL, WORD, WORDS, text_of

INNER = "sampling_params."
JSON_SCHEMA = Means(
    Grammar(json.dumps(SCHEMA), QUOTED), option="grammar", values=[*map(json.dumps, values.SCHEMAS)]
)


def sampling_params(prefix):
    """Returns the other fields that `SamplingParams` and OpenAI's routes have in common."""
    fields = {
        "ebnf": Means(Grammar('root ::= "yes" | "no"'), option="grammar", values=["root ::= root"]),
        "json_schema": JSON_SCHEMA,
        "stop_regex": Changes("[aeio]", values=values.REGEXES),
        "no_stop_trim": Changes(True, needs={f"{prefix}stop": ["a", "e", "i", "o"]}),
        "skip_special_tokens": Changes(),
        "custom_params": Keeps({"word": 1}),  # a custom logit processor would read them
        "watermark": Refused({"enabled": True}, only_listed=True),
    }
    return {prefix + name: account for name, account in fields.items()}


EVERY_ROUTE = {
    "rid": Keeps(),
    "session_id": Keeps("word"),
    "session_params": Changes(values=[{"id": "none"}]),
    "extra_key": Keeps("word"),
    "cache_salt": Keeps("word"),
    "priority": Keeps(1),
    "custom_labels": Keeps({"word": "word"}),
    "routed_dp_rank": Keeps(0),
    "data_parallel_rank": Keeps(0),
    "custom_logit_processor": Refused("word", harmless=[[None]]),  # unless the server allows them
    "return_hidden_states": Refused(True),  # the same
    "return_routed_experts": Refused(True),
    "routed_experts_start_len": Refused(1),
    "lora_path": Refused(Own.EMPTY_FOLDER),
    "bootstrap_host": Refused(Own.HOST),
    "bootstrap_port": Refused(Own.PORT),
    "bootstrap_room": Refused(1, harmless=[[None]]),
    "disagg_prefill_dp_rank": Refused(1),
    "return_sampling_mask": Keeps(True),
    "sampling_logprobs_mode": Keeps("support", needs={"return_sampling_mask": True}),
    "return_flat_raw_sampling_mask": Keeps(needs={"return_sampling_mask": True}),
    "return_flat_raw_sampling_mask_b64": Keeps(),
    "return_flat_raw_output_top_logprobs": Keeps(),
    "return_flat_raw_top_logprobs_b64": Keeps(),
    "return_prompt_token_ids": Keeps(True, shows="prompt_token_ids"),
    # These say how images and videos are cut up, and the request has none.
    **dict.fromkeys(["images_config", "video_config", "mm_processor_kwargs", "use_audio_in_video"], Keeps()),
    **dict.fromkeys(["max_dynamic_patch", "min_dynamic_patch", "doc_split_options", "modalities"], Keeps()),
    **dict.fromkeys(["image_max_dynamic_patch", "video_max_dynamic_patch"], Keeps()),
}
BOTH = (
    EVERY_ROUTE
    | sampling_params("")
    | {
        "return_token_ids": Keeps(True, shows="token_ids"),
        "return_cached_tokens_details": Keeps(True),
        "return_spec_tokens_details": Keeps(True),
    }
)
COMPLETIONS = {
    "best_of": Refused(2, harmless=[1]),
    "suffix": Refused("word"),
    "session_params": Refused({"id": "none"}),
}
CHAT = {
    "input_ids": Changes(OTHER_WORDS),
    "continue_final_message": Changes(),
    "chat_template_kwargs": Changes(values=[{"add_generation_prompt": False}]),
    "return_meta_info": Keeps(True, shows="meta_info"),
    "return_token_ids": Keeps(True, shows="response_token_ids"),
    "return_sampling_mask": Keeps(True, needs={"return_meta_info": True}, shows="meta_info"),
    "sampling_logprobs_mode": Keeps(needs={"return_sampling_mask": True, "return_meta_info": True}),
    "return_input_ids_in_sglext": Keeps(True, shows="sglext"),
    "return_output_ids_in_sglext": Keeps(True, shows="sglext"),
    "tools": Keeps([TOOL], needs={"tool_choice": "none"}),
    "tool_choice": Changes(
        values=[{"type": "function", "function": {"name": "word"}}], needs={"tools": [TOOL]}
    ),
    # The template or a parser would read these.
    **dict.fromkeys(["parallel_tool_calls", "separate_reasoning", "stream_reasoning"], Keeps(False)),
    **dict.fromkeys(["reasoning_effort", "thinking", "task"], Keeps()),
}

SCORED = {"return_logprob": True}
SPELLING = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
MEDIA = {"example": Own.IMAGE_URL, "values": [Own.IMAGE_FILE, [Own.IMAGE_URL], [], None]}
NATIVE = (
    values.sampling_fields(INNER, **SPELLING)
    | sampling_params(INNER)
    | EVERY_ROUTE
    | {
        "text": Means(
            text_of(OTHER_WORDS),
            option="prompt",
            values=[*values.TEXTS, *values.TEXT_BATCHES],
            only_listed=True,
        ),
        "input_ids": Means(
            OTHER_WORDS,
            option="prompt",
            values=[*values.TOKENS, *values.TOKEN_BATCHES],
            only_listed=True,
            needs={"text": None},
        ),
        "input_embeds": Refused([[0.5]], values=[Invalid([]), Invalid([[]])], needs={"text": None}),
        "stream": Keeps(True),
        "return_logprob": Keeps(True, shows="output_token_logprobs"),
        "logprob_start_len": Keeps(0, needs=SCORED, shows="input_token_logprobs", values=[len(WORDS)]),
        "top_logprobs_num": Keeps(
            2, needs=SCORED, shows="output_top_logprobs", values=[values.VOCABULARY + 1]
        ),
        "token_ids_logprob": Keeps([WORD], needs=SCORED, shows="output_token_ids_logprobs"),
        "token_ids_logprob_rows": Keeps(
            [[WORD]] * (len(WORDS) - 1),
            needs=SCORED
            | {"text": None, "input_ids": WORDS, "logprob_start_len": 0, f"{INNER}max_new_tokens": 0},
        ),
        "token_indices_to_pool": Changes(values=[[0]], needs={f"{INNER}max_new_tokens": 0}),
        "return_text_in_logprobs": Keeps(True, needs=SCORED),
        "return_flat_raw_top_logprobs": Keeps(
            True, needs=SCORED | {"logprob_start_len": 0, "top_logprobs_num": 2}
        ),
        "watermark": Refused({"enabled": True}, only_listed=True),
        "max_thinking_tokens": Refused(3),
        "bidir_prefix_len": Refused(3, harmless=[-1]),
        "decision_layout": Refused([1]),
        "positional_embed_overrides": Refused({"word": 1}),
        **dict.fromkeys(["image_data", "video_data", "audio_data"], Refused(**MEDIA)),
        **dict.fromkeys(
            ["mm_hashes", "mm_content_hashes", "mm_routing_labels"], Refused(["word"], harmless=[[[]]])
        ),
        **dict.fromkeys(
            ["background", "return_bytes", "return_entropy", "return_indexer_topk"], Refused(True)
        ),
        **dict.fromkeys(["lora_id", "bootstrap_pair_key"], Refused("word")),
        "decode_tp_size": Refused(2),
        "need_wait_for_mm_inputs": Refused(True),
        "num_items_assigned": Refused({"word": [1]}),
        "encoder_urls": Refused([Own.IMAGE_URL]),
        "encoder_handoff": Refused({"word": 1}),
        "http_worker_ipc": Refused(Own.EMPTY_FOLDER),
        "multi_item_delimiter_indices": Refused([1], harmless=[[[]]]),
        "kv_hints": Refused({"word": 1}),
        # Logs, metrics, routers and parsers read these.
        **dict.fromkeys(["log_metrics", "no_logs", "require_reasoning"], Keeps(True)),
        **dict.fromkeys(["routing_key", "conversation_id"], Keeps("word")),
        **dict.fromkeys(["external_trace_header", "received_time"], Keeps()),
        f"{INNER}sampling_seed": Keeps(1, needs={f"{INNER}temperature": 1.0}),
        f"{INNER}structural_tag": Changes(),
        f"{INNER}spaces_between_special_tokens": Keeps(False),
        f"{INNER}stream_interval": Keeps(2, needs={"stream": True}),
        f"{INNER}beam_width": Refused(2, harmless=[1]),
        f"{INNER}ebnf_full_assistant": Keeps(),
        f"{INNER}is_normalized": Refused(True),
        **{f"{INNER}{name}": Refused("word") for name in ("stop_strs", "stop_regex_strs")},
        **{f"{INNER}{name}": Refused(3) for name in ("stop_str_max_len", "stop_regex_max_len")},
    }
)


def native_choices(documents, is_stream):
    """In a stream, each event has all of its answer so far."""
    answers = documents[0] if isinstance(documents[0], list) else documents
    last = {answer.get("index", 0) if is_stream else place: answer for place, answer in enumerate(answers)}
    return [
        Choice(one["text"], one["output_ids"], (one["meta_info"]["finish_reason"] or {}).get("type"))
        for _, one in sorted(last.items())
    ]


def sampling_params_schema():
    """The OpenAPI document takes any object for them, so they are read from the class's source."""
    source = distribution("sglang").locate_file("sglang/srt/sampling/sampling_params.py").read_text()
    (found,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "SamplingParams"]
    patterns = {
        r"Dict\[": {"type": "object"},
        r"Set\[int": {"type": "array", "items": {"type": "integer"}},
        r"List\[str": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]},
        r"\bint\b": {"type": "integer"},
        r"\bfloat\b": {"type": "number"},
        r"\bbool\b": {"type": "boolean"},
        r"\bstr\b": {"type": "string"},
    }
    return {
        INNER + node.target.id: next(
            (
                schema
                for pattern, schema in patterns.items()
                if re.search(pattern, ast.unparse(node.annotation))
            ),
            {},
        )
        for node in found.body
        if isinstance(node, ast.AnnAssign)
    }


EXPERTS, NO_SUCH = "does not record the experts", {"group_name": "none"}
_STOPS = "It is meant to hold up or to end the neighbour."
_CONNECTS = "It waits for another process to join a group."


class Sglang(Dialect):
    routes = (
        *values.openai_routes(BOTH, COMPLETIONS, CHAT),
        Route(
            "/generate",
            {"text": text_of(WORDS), f"{INNER}max_new_tokens": values.MAX_TOKENS, f"{INNER}temperature": 0},
            native_choices,
            NATIVE,
            combinations=[
                {"text": Invalid("")},
                {"return_logprob": [True]},
                {"logprob_start_len": 0, f"{INNER}max_new_tokens": 0},
                {"token_ids_logprob": [WORD], f"{INNER}max_new_tokens": 0},
            ],
        ),
    )
    calls = (
        *(Call(f"/{verb}_expert_distribution_record", refusal=EXPERTS) for verb in ("start", "stop", "dump")),
        Call("/release_memory_occupation", {}, "Releasing memory"),
        Call("/resume_memory_occupation", {}),
        Call("/load_lora_adapter", {"lora_name": "word", "lora_path": Own.EMPTY_FOLDER}, "LoRA"),
        Call(
            "/load_lora_adapter_from_tensors",
            {"lora_name": "word", "config_dict": {}, "serialized_named_tensors": []},
        ),
        Call("/unload_lora_adapter", {"lora_name": "word"}, "LoRA"),
        Call("/update_weights_from_disk", {"model_path": Own.EMPTY_FOLDER}, ""),
        Call("/update_weights_from_tensor", {"serialized_named_tensors": []}, ""),
        Call("/update_weights_from_ipc", {"zmq_handles": {}}, ""),
        Call("/update_weights_from_distributed", {"names": [], "dtypes": [], "shapes": []} | NO_SUCH, ""),
        Call("/destroy_weights_update_group", NO_SUCH, ""),
        Call("/send_weights_to_remote_instance", {"master_address": Own.HOST, "ports": ""} | NO_SUCH, ""),
        Call("/plugin_weight_update", {"handler": "none"}, ""),
        Call("/end_weight_update", {}, ""),
        Call("/update_weight_version", {"new_version": "word", "abort_all_requests": False}),
        Call("/get_weights_by_name", {"name": "none"}),
        Call("/weights_checker", {"action": "none"}, ""),
        Call("/pd_role_switch", {"new_role": "decode"}, ""),
        Call("/scale_elastic_ep", {"new_ep_size": 2}, ""),
        Call("/checkpoint/restore"),
        Call("/checkpoint/prepare", refusal=""),
        Call("/add_external_corpus", {"corpus_id": "word", "documents": ["word"]}, ""),
        Call("/remove_external_corpus", {"corpus_id": "word"}, ""),
        Call("/hicache/storage-backend/clear"),
        Call("/clear_hicache_storage_backend"),
        Call("/hicache/storage-backend", method="DELETE", refusal=""),
        Call("/unified-cache/external-linker", method="DELETE", refusal=""),
        Call("/stop_profile", refusal=""),
        Call("/start_profile", {"output_dir": Own.EMPTY_FOLDER, "activities": ["CPU"], "with_stack": False}),
        Call("/stop_profile"),
        Call("/flush_cache"),
        Call("/set_internal_state", {"server_args": {"none": 1}}),
        Call("/set_trace_level?level=0"),
        Call("/configure_logging", {"log_level": "none"}),
        Call("/freeze_gc"),
        Call("/continue_generation", {}),
        Call("/abort_request", {"rid": "none"}),
        Call("/open_session", {"capacity_of_str_len": -1, "session_id": "opened"}),
        Call("/generate", {"text": "", "session_params": {"id": "opened"}}),
        Call("/close_session", {"session_id": "opened"}),
        Call("/close_session", {"session_id": "none"}),
        Call("/encode", {"text": "word"}, ""),
        Call("/classify", {"text": "word"}, ""),
        Call("/v1/embeddings", {"input": "word"}, ""),
        Call("/v2/embed", {"texts": ["word"]}, ""),
        Call("/v1/classify", {"input": "word"}),
        Call("/v1/rerank", {"query": "word", "documents": ["word"]}),
        Call("/v1/score", {"query": "", "items": [""], "label_token_ids": [WORD]}),
        Call("/v1/score", {"query": "word", "items": ["word"], "label_token_ids": [WORD]}),
        Call("/v1/responses", {"input": "", "max_output_tokens": 2}),
        Call("/v1/responses/{response_id}/cancel"),
        Call("/v1/messages", {"model": "word", "messages": values.said(""), "max_tokens": 2}),
        Call("/v1/messages/count_tokens", {"model": "word", "messages": values.said("")}),
        Call("/api/generate", {"model": "word", "prompt": "", "stream": False}),
        Call("/api/chat", {"model": "word", "messages": values.said(""), "options": {"num_predict": 2}}),
        Call("/invocations", {"messages": values.said(""), "max_tokens": 2}),
        Call("/vertex_generate", {"instances": [{"text": ""}]}),
        Call("/parse_function_call", {"text": ""}),
        *(Call(path, {"prompt": ""}) for path in ("/tokenize", "/v1/tokenize")),
        *(Call(path, {"tokens": [values.VOCABULARY]}) for path in ("/detokenize", "/v1/detokenize")),
        *(Call(path, {}) for path in ("/separate_reasoning", "/api/show", "/v1/decisions", "/v1/systemone")),
        Call("/v1/audio/transcriptions", {}),
    )
    not_called = {  # noqa: RUF012
        "/pause_generation": _STOPS,
        "/begin_weight_update": _STOPS,
        "/slow_down": _STOPS,
        "/init_weights_update_group": _CONNECTS,
        "/init_weights_send_group_for_remote_instance": _CONNECTS,
    }

    server_arguments = ("--admin-api-key", ADMIN_KEY)

    def schema(self, document, route):
        inner = sampling_params_schema() if route.path == "/generate" else {}
        return super().schema(document, route) | inner


dialect = Sglang()
