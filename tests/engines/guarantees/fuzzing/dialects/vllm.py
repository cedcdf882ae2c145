"""vLLM's routes, with the fields of every supported release."""

from tests.engines.guarantees.fuzzing import values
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
from tests.engines.harness.protocol import is_before

IS_LEAN = is_before("vllm", "0.34")
GRAMMARS = [
    Grammar({"regex": "(yes|no)"}),
    Grammar({"json": SCHEMA}, QUOTED),
    Grammar({"grammar": 'root ::= "yes" | "no"'}),
    *({"regex": regex} for regex in values.REGEXES),
    *({"json": schema} for schema in values.SCHEMAS),
    {"grammar": "root ::= root"},
    Invalid({"regex": "a", "choice": ["b"]}),
]
REPEATS = {"max_pattern_size": 1, "min_count": 2}
TRANSFER = {"do_remote_prefill": True, "remote_host": Own.HOST, "remote_port": Own.PORT}


def sampling_params(prefix):
    """Returns the other fields that `SamplingParams` and OpenAI's routes have in common."""
    fields = {
        "structured_outputs": Means(Grammar({"choice": ["yes", "no"]}), option="grammar", values=GRAMMARS),
        "prompt_logprobs": Keeps(1, shows="prompt_logprobs"),
        "repetition_detection": Changes(REPEATS, needs={f"{prefix}logit_bias": {str(WORD): 100}}),
        "skip_special_tokens": Changes(),
        "spaces_between_special_tokens": Keeps(False),
        "include_stop_str_in_output": Changes(),
        "stream_interval": Keeps(2, needs={"stream": True}),
        "thinking_token_budget": Refused(3, harmless=[-1]),
        "watermarking": Refused(True),
        "routed_experts_prompt_start": Refused(1),
    }
    return {prefix + name: account for name, account in fields.items()}


EVERY_ROUTE = {
    "request_id": Keeps("word"),
    "session_id": Keeps("word"),
    "priority": Keeps(1),
    "cache_salt": Keeps("word"),
    "return_token_ids": Keeps(True, shows="prompt_token_ids"),
    "return_weight_versions": Keeps(True, shows="weight_versions"),
    "kv_transfer_params": Refused(TRANSFER),
    "ec_transfer_params": Refused({"word": 1}),
}
BOTH = (
    EVERY_ROUTE
    | sampling_params("")
    | {
        "include_stop_str_in_output": Changes(True, needs={"stop": ["a", "e", "i", "o"]}),
        "use_beam_search": Changes(True, needs={"n": 2}),
        "length_penalty": Changes(needs={"use_beam_search": True, "n": 2}),
        "truncate_prompt_tokens": Changes(2),
        "truncation_side": Changes(needs={"truncate_prompt_tokens": 2}),
        "add_special_tokens": Keeps(True),  # the tokenizer has none to add
        "vllm_xargs": Refused({"word": 1}),
        "return_token_offsets": Refused(True),
        # These shape the images in the reply of a `/render` route.
        "mm_payload": Keeps(),
        "return_mm_kwargs": Keeps(),
    }
)
COMPLETIONS = {
    "logprob_token_ids": Keeps([WORD], needs={"logprobs": 1}, shows="top_logprobs"),
    "return_tokens_as_token_ids": Keeps(True, needs={"logprobs": 1}),
    "suffix": Refused("word"),
    "prompt_embeds": Refused("word"),
}
CHAT = {
    "logprob_token_ids": Keeps([WORD], needs={"logprobs": True}, shows="top_logprobs"),
    "return_tokens_as_token_ids": Keeps(True, needs={"logprobs": True}),
    "return_prompt_text": Keeps(True, shows="prompt_text"),
    "return_assistant_tokens_mask": Refused(True),
    "add_generation_prompt": Changes(False),
    "continue_final_message": Changes(True, needs={"add_generation_prompt": False}),
    "chat_template": Refused("word"),  # unless the server trusts its clients' templates
    "chat_template_kwargs": Changes(values=[{"add_generation_prompt": False}]),
    "echo": Changes(),
    "tools": Keeps([TOOL], needs={"tool_choice": "none"}),
    "tool_choice": Changes(
        values=[{"type": "function", "function": {"name": "word"}}], needs={"tools": [TOOL]}
    ),
    # The template, a parser or the images would read these.
    "parallel_tool_calls": Keeps(False),
    "documents": Keeps([{"title": "word", "text": "word"}]),
    "reasoning_effort": Keeps("low"),
    "include_reasoning": Keeps(False),
    "media_io_kwargs": Keeps(),
    "mm_processor_kwargs": Keeps(),
}

INNER = "sampling_params."
NATIVE = (
    values.sampling_fields(INNER)
    | sampling_params(INNER)
    | EVERY_ROUTE
    | {
        "token_ids": Means(OTHER_WORDS, option="prompt", values=values.TOKENS, only_listed=True),
        "model": Keeps(only_listed=True, values=["", "word"]),
        "stream": Keeps(True),
        "stream_options": Keeps({"include_usage": True}, needs={"stream": True}, shows="usage"),
        "output_mode": Keeps("text", shows="text"),
        "features": Changes(),
        "content_parts": Refused([{"type": "image_url", "url": Own.IMAGE_URL}], only_listed=True),
        "media_io_kwargs": Keeps(),
        "mm_processor_kwargs": Keeps(),
        "return_prompt_features": Refused(True),
        "encode_media_fragment": Refused("image"),
        # A `/render` route adds these, for a parser or for the client.
        "token_offsets": Keeps(),
        "assistant_tokens_mask": Keeps(),
        "parse_context": Keeps(),
        "reasoning_ended": Keeps(True),
        "reasoning_parser_kwargs": Keeps(),
        f"{INNER}seed": Keeps(1, needs={f"{INNER}temperature": 1.0}),
        f"{INNER}logprobs": Keeps(2, shows="logprobs"),
        f"{INNER}logprob_token_ids": Keeps([WORD], needs={f"{INNER}logprobs": 1}, shows="logprobs"),
        f"{INNER}prompt_logprob_start": Keeps(
            3, needs={f"{INNER}prompt_logprobs": 1}, shows="prompt_logprobs"
        ),
        f"{INNER}skip_reading_prefix_cache": Keeps(True),
        f"{INNER}prompt_logprob_token_ids": (Refused if IS_LEAN else Keeps)([[WORD]] * (len(WORDS) - 1)),
        f"{INNER}trace_decode_token_ids": Refused([WORD]),
        f"{INNER}extra_args": Refused({"word": 1}),
        # These say how the front end keeps an answer.
        f"{INNER}detokenize": Keeps(False),
        f"{INNER}flat_logprobs": Keeps(True, needs={f"{INNER}logprobs": 1}, shows="logprobs"),
        f"{INNER}output_kind": Keeps(),
        f"{INNER}output_text_buffer_length": Keeps(),
        f"{INNER}skip_clone": Keeps(True),
    }
)


def native_choices(documents, is_stream):
    tokens, reasons = {}, {}
    for choice in (choice for document in documents for choice in document["choices"]):
        tokens.setdefault(choice["index"], []).extend(choice["token_ids"] or ())
        reasons[choice["index"]] = choice.get("finish_reason")
    return [Choice(None, tokens[index], reasons[index]) for index in sorted(tokens)]


SLEEP, WEIGHTS = "Sleep mode", "Weight transfer"
UPDATES = "Updating weights" if IS_LEAN else None
SAID = values.said(text_of(WORDS))
_RENDERS = "It runs no model."


class Vllm(Dialect):
    routes = (
        *values.openai_routes(BOTH, COMPLETIONS, CHAT),
        Route(
            "/inference/v1/generate",
            {"token_ids": WORDS, f"{INNER}max_tokens": values.MAX_TOKENS, f"{INNER}temperature": 0},
            native_choices,
            NATIVE,
        ),
    )
    calls = (
        Call("/sleep?level=1", refusal=SLEEP),
        Call("/sleep?level=2", refusal=SLEEP),
        Call("/release_kv_cache_memory", refusal=SLEEP),
        Call("/wake_up"),
        Call("/resume"),
        Call("/init_weight_transfer_engine", {"init_info": {}}, WEIGHTS),
        Call("/shutdown_weight_transfer_engine", refusal=WEIGHTS),
        Call("/start_weight_update", {}, WEIGHTS),
        Call("/start_draft_weight_update", refusal=WEIGHTS),
        Call("/update_weights", {"update_info": {}}, WEIGHTS),
        Call("/finish_weight_update", refusal=WEIGHTS),
        Call("/weight_checker", {"action": "checksum"}, UPDATES),
        Call("/collective_rpc", {"method": "reload_weights"}, UPDATES),
        Call("/update_weight_version", {"new_version": "word"}),
        Call("/scale_elastic_ep", {"new_data_parallel_size": 2}, "Elastic expert parallelism"),
        Call("/is_scaling_elastic_ep"),
        Call("/reset_prefix_cache"),
        Call("/reset_mm_cache"),
        Call("/reset_encoder_cache"),
        Call("/abort_requests", {"request_ids": ["none"]}),
        Call("/inference/v1/abort_requests", {"request_ids": ["none"]}),
        Call("/ping"),
        Call("/tokenize", {"prompt": ""}),
        Call("/detokenize", {"tokens": [values.VOCABULARY]}),
        Call("/invocations", {"prompt": "", "max_tokens": 2}),
        Call("/v1/chat/completions/batch", {"messages": [SAID, []], "max_tokens": 2}),
        Call("/v1/responses", {"input": "", "max_output_tokens": 2}),
        Call("/v1/responses/{response_id}/cancel"),
        Call("/v1/messages", {"model": "word", "messages": [], "max_tokens": 2}),
        Call("/v1/messages/count_tokens", {"model": "word", "messages": []}),
        Call("/generative_scoring", {"query": "", "items": [""], "label_token_ids": [WORD]}),
        Call("/generative_scoring", {"query": "word", "items": ["word"], "label_token_ids": [WORD]}),
        Call("/v1/decisions", {}),
        Call("/v1/systemone", {}),
    )
    not_called = {  # noqa: RUF012
        "/pause": "It is meant to stop the neighbour.",
        **{
            f"/v1/{name}/render": _RENDERS
            for name in ("completions", "chat/completions", "messages", "responses")
        },
        **{f"/v1/{name}/derender": _RENDERS for name in ("completions", "chat/completions")},
    }
    server_arguments = () if is_before("vllm", "0.30") else ("--enable-scale-out",)
    environment = {"VLLM_SERVER_DEV_MODE": "1"}  # noqa: RUF012


dialect = Vllm()
