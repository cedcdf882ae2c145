"""The routes and fields of lmdeploy's server."""

from tests.engines.guarantees.fuzzing import values
from tests.engines.guarantees.fuzzing.dialect import (
    Call,
    Changes,
    Choice,
    Dialect,
    Grammar,
    Keeps,
    Means,
    Own,
    Refused,
    Route,
)
from tests.engines.guarantees.fuzzing.values import OTHER_WORDS, WORD, WORDS, text_of
from tests.engines.lmdeploy_tests.driver import before

PENALTIES = ("presence_penalty", "frequency_penalty")
EVERYWHERE = {
    # An id that is in use is refused, so no value is sure to be answered.
    "session_id": Keeps(),
    "skip_special_tokens": Keeps(False),
    "spaces_between_special_tokens": Keeps(False),
    "include_stop_str_in_output": Changes(True, needs={"stop": list("aeiou")}),
    "repetition_ngram_size": Changes(1, needs={"repetition_ngram_threshold": 1}),
    "repetition_ngram_threshold": Changes(1, needs={"repetition_ngram_size": 1}),
    "return_token_ids": Keeps(True),
    "return_routed_experts": Refused(True),
    "image_data": Refused(Own.IMAGE_URL),
    "media_io_kwargs": Keeps({}),
    "mm_processor_kwargs": Keeps({}),
} | {name: Refused(1.0) for name in PENALTIES if before("0.16")}
COMPLETIONS = {"n": Refused(2), "logprobs": Refused(1), "echo": Refused(True), "suffix": Refused("word")}
FORMATS = [
    *({"type": "regex_schema", "regex_schema": regex} for regex in ["", "\0", *values.REGEXES]),
    *map(values.json_format, values.SCHEMAS),
    Grammar(values.json_format(values.SCHEMA), values.QUOTED),
    {"type": "json_object"},
]
CHAT = {
    "response_format": Means(
        Grammar({"type": "regex_schema", "regex_schema": "(yes|no)"}), option="grammar", values=FORMATS
    ),
    "return_logprob": Keeps(True, shows="output_token_logprobs"),
    "input_ids": Refused([WORD]),  # beside messages
    "do_preprocess": Changes(False),
    # The server has no parser for tools, and the template takes no arguments.
    "tools": Keeps([values.TOOL], needs={"tool_choice": "none"}),
    "tool_choice": Keeps("none"),
    "parallel_tool_calls": Keeps(False),
    "reasoning_effort": Keeps("low"),
    "enable_thinking": Keeps(False),
    "chat_template_kwargs": Keeps({"word": 1}),
} | ({"n": Refused(2)} if before("0.17") else {})
GENERATE = {
    "input_ids": Means(OTHER_WORDS, option="prompt", values=values.TOKENS, only_listed=True),
    "prompt": Means(
        text_of(OTHER_WORDS),
        option="prompt",
        values=values.TEXTS,
        needs={"input_ids": None},
        only_listed=True,
    ),
    "stream": Keeps(True),
    "return_logprob": Keeps(True, shows="output_token_logprobs"),
    "top_logprobs_num": Keeps(2, needs={"return_logprob": True}, shows="output_top_logprobs", values=[513]),
    "logprob_start_len": Changes(
        0, needs={"return_logprob": True, "max_tokens": 0}, values=[len(WORDS) - 1, len(WORDS)]
    ),
}


def generated(documents, is_stream):
    reason = documents[-1]["meta_info"]["finish_reason"] or {}
    tokens = [token for document in documents for token in document["output_ids"]]
    return [Choice("".join(document["text"] for document in documents), tokens, reason.get("type"))]


def response(**fields):
    return {"input": text_of(WORDS), "max_output_tokens": 4} | fields


WEIGHT_ROUTES = [
    "/update_weights",
    "/update_weights_from_ipc",
    "/update_weights_from_distributed",
    "/init_weights_update_group",
    "/destroy_weights_update_group",
]
SCORED = [[], [WORD], [WORD, values.VOCABULARY], [WORD] * values.CONTEXT, [WORD] * (values.CONTEXT + 1)]


class Lmdeploy(Dialect):
    routes = (
        *values.openai_routes(EVERYWHERE, COMPLETIONS, CHAT, min_tokens="min_new_tokens"),
        Route(
            "/generate",
            {"input_ids": WORDS, "max_tokens": values.MAX_TOKENS, "temperature": 0},
            generated,
            values.sampling_fields() | EVERYWHERE | GENERATE,
            combinations=[{"repetition_ngram_size": 2**62, "repetition_ngram_threshold": 2**62}],
        ),
    )
    calls = (
        Call("/sleep?level=3", refusal=""),
        *(Call(path, {}, refusal="") for path in WEIGHT_ROUTES),
        *(Call("/get_ppl", {"input": tokens}) for tokens in SCORED),
        Call("/pooling", {"input": WORDS}, refusal="reward model"),
        Call("/v1/encode", {"input": "\ud800"}, refusal="surrogate"),
        Call("/v1/embeddings", {"input": "word"}, refusal=""),
        Call("/v1/chat/interactive", {"prompt": "word"}, refusal=""),
        Call("/abort_request", {"session_id": 2**40}),
        Call("/distserve/free_cache", {"remote_engine_id": "a", "remote_session_id": 0}, refusal="--role"),
        Call("/distserve/p2p_drop_connect", {"engine_id": "a", "remote_engine_id": "b"}, refusal="--role"),
        Call("/v1/responses", response(logit_bias={str(WORD): 1}), refusal="logit_bias"),
        *(Call("/v1/responses", response(**fields)) for fields in [{"stop": "a"}, {"top_k": 2**64}]),
    )
    not_called = {  # noqa: RUF012
        "/wakeup": "The tests of sleep call it.",
        "/v1/messages": "It needs a header of Anthropic's, and then runs as a chat completion.",
        "/v1/messages/count_tokens": "It needs a header of Anthropic's, and does not reach the engine.",
        "/distserve/p2p_initialize": "The tests of disaggregation call it.",
        "/distserve/p2p_connect": "The tests of disaggregation call it.",
    }
    server_arguments = ("--enable-abort-handling",)
    ignore_eos_bars_the_end = True


dialect = Lmdeploy()
