"""Edge values for each type of a JSON schema, and the fields that all servers spell alike."""

import math
import re

from tests.engines.guarantees.fuzzing import openapi
from tests.engines.guarantees.fuzzing.dialect import (
    NO_EXAMPLE,
    Changes,
    Choice,
    Grammar,
    Invalid,
    Keeps,
    Means,
    Own,
    Route,
)
from tests.engines.harness.models import tokenizer
from tests.engines.harness.text import random_prompt

CONTEXT = 1024  # of the server under test
VOCABULARY = tokenizer.VOCABULARY_SIZE
END = tokenizer.SPECIAL_IDS["<|im_end|>"]
WORD_IDS = list(tokenizer.ANSWER_IDS)
WORD = WORD_IDS[20]
WORDS, OTHER_WORDS = random_prompt(9, "drawn"), random_prompt(20, "drawn")
MAX_TOKENS = 6
# A field with such a name may make the server open something.
ADDRESS = re.compile(
    r"(^|[._])(urls?|uri|host|port|paths?|dir|file|ipc|address|endpoint|(image|video|audio)_data)($|_)"
)

INTEGERS = [-(2**63) - 1, -2, -1, 0, 1, 3, 2**31, 2**63, 2**64]
NUMBERS = [-1.0, 0.0, 1e-300, 1e-40, 1e-6, 0.5, 1.0, 2.0, 1e300, math.inf, math.nan]
STRINGS = ["", " ", "word", "é\0😀", "\ud800", "long " * 1000]
TOKEN_LISTS = [[], [WORD], [WORD, WORD], [END], [-1], [VOCABULARY], [2**31], [2**64], list(range(VOCABULARY))]


def text_of(words) -> str:
    return "".join(" " + tokenizer.WORDS[WORD_IDS.index(word)] for word in words)


def values_of(name, account, schema) -> list:
    """Returns all that the field is drawn from."""
    listed = [*([] if account.example is NO_EXAMPLE else [account.example]), *account.values]
    if account.only_listed or ADDRESS.search(name):
        return listed
    of_another_type = "word" if all(one.get("type") == "object" for one in _typed(schema)) else {"word": [1]}
    return [*listed, *edge_values(schema), None, of_another_type]


def edge_values(schema) -> list:
    return [value for one in _typed(schema) for value in _edge_values(one)]


def _typed(schema):
    return [one for one in openapi.alternatives(schema) if one.get("type") != "null"]


def _edge_values(schema):
    if "enum" in schema or "const" in schema:
        return schema.get("enum") or [schema["const"]]
    kind = schema.get("type")
    if kind == "array":
        items = schema.get("items", {})
        if items.get("type") == "integer":
            return TOKEN_LISTS
        return [[], *([item] for item in edge_values(items))]
    if kind == "object":
        return _objects(schema)
    scalars = {"boolean": [False, True], "integer": INTEGERS, "number": NUMBERS, "string": STRINGS}
    return scalars.get(kind, ["", "word", -1, [], {}, {"word": 1}])


def _objects(schema):
    """Returns objects that have what is required, and an edge value in one property."""
    inner = {name: one for name, one in schema.get("properties", {}).items() if not ADDRESS.search(name)}
    if not inner:
        entries = schema.get("additionalProperties")
        return [{}, *({"word": value} for value in edge_values(entries if isinstance(entries, dict) else {}))]
    options = {name: edge_values(one) or [None] for name, one in inner.items()}
    required = [name for name in schema.get("required", ()) if name in options]
    least = {name: "word" if "word" in options[name] else options[name][0] for name in required}
    return [least, *(least | {name: value} for name, values in options.items() for value in values)]


TEXTS = [
    Invalid(""),
    " ",
    "é\0😀",
    "\ud800",
    "<|im_end|>",
    text_of(random_prompt(CONTEXT - MAX_TOKENS, "full")),
    text_of(random_prompt(CONTEXT - 1, "full")),
    Invalid(text_of(random_prompt(CONTEXT + 1, "too long"))),
]
TEXT_BATCHES = [
    [text_of(WORDS), text_of(OTHER_WORDS)],
    Invalid([]),
    Invalid([""]),
    Invalid([text_of(WORDS), ""]),
]
TOKENS = [
    [WORD],
    [0, VOCABULARY - 1],
    *map(Invalid, [[], [-1], [VOCABULARY], [2**31], [2**64], [WORD] * 2000]),
]
TOKEN_BATCHES = [[WORDS, OTHER_WORDS], Invalid([[]]), Invalid([WORDS, []]), Invalid([WORDS, [VOCABULARY]])]


def said(content, role="user"):
    return [{"role": role, "content": content}]


MESSAGES = [
    *(said(getattr(text, "value", text)) for text in TEXTS),
    *map(said, [None, [], [{"type": "text", "text": ""}], [{"type": "word"}]]),
    *(said("word", role) for role in ("system", "assistant", "tool", "word", "")),
    Invalid([]),
    Invalid([{}]),
    Invalid(said([{"type": "image_url", "image_url": {"url": Own.IMAGE_URL}}])),  # the model reads only text
]
YES_OR_NO = Grammar("(yes|no)")
REGEXES = ["(", "a{99999999999}", "[^\\s\\S]", "(?=a)b", "()"]
SCHEMA = {"type": "string", "enum": ["yes", "no"]}
QUOTED = ('"yes"', '"no"')
SCHEMAS = [{}, {"type": "word"}, {"enum": []}, {"$ref": "#"}, {"type": "integer", "minimum": 2, "maximum": 1}]
TOOL = {"type": "function", "function": {"name": "word", "parameters": {"type": "object", "properties": {}}}}
SAMPLED = {"temperature": 1.0}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "word", "schema": schema}}


def sampling_fields(prefix="", **spelling) -> dict:
    """Returns the options that the judge follows, under `prefix` and the engine's names for them."""
    sampled = {f"{prefix}temperature": 1.0}
    half = WORD_IDS[::2]
    biases = [{END: 100}, {0: 100}, {WORD: 1e300}, {WORD: math.nan}, {-1: 1}, {VOCABULARY: 1}]
    biases.append(dict.fromkeys(range(VOCABULARY), -100))
    options = {
        "max_tokens": {"example": 3, "values": [CONTEXT - len(WORDS), CONTEXT]},
        "min_tokens": {"example": 3, "values": [MAX_TOKENS, MAX_TOKENS + 1]},
        "temperature": {"example": 0.5},
        "top_k": {"example": 2, "values": [VOCABULARY, VOCABULARY + 1], "needs": sampled},
        "top_p": {"example": 0.2, "needs": sampled},
        "min_p": {"example": 0.7, "needs": sampled},
        "n": {"example": 2, "needs": sampled},
        "presence_penalty": {"example": -2.0},
        "frequency_penalty": {"example": -2.0},
        "repetition_penalty": {"example": 0.1},
        "logit_bias": {
            "example": {str(WORD): 100},
            "values": [{str(token): bias for token, bias in one.items()} for one in biases],
        },
        "allowed_token_ids": {"example": half[:3]},
        "bad_words": {"example": [text_of([word]) for word in half], "values": [["yes", "no", "y", "n"]]},
        "stop": {"example": ["a", "e", "i", "o"]},
        "stop_token_ids": {"example": half},
        "ignore_eos": {"example": True},
        "regex": {"example": YES_OR_NO, "values": REGEXES},
    }
    return {prefix + spelling.get(name, name): Means(option=name, **how) for name, how in options.items()}


def contradictions(fields) -> list[dict]:
    """Returns options that pull against each other, in the spelling of `fields`."""
    names = {getattr(account, "option", None): name for name, account in reversed(fields.items())}
    everything = list(range(VOCABULARY))
    combinations = [
        {"grammar": None, "min_tokens": 5},
        {"grammar": None, "min_tokens": 5, "temperature": 1.0, "top_p": 0.9},
        {"grammar": None, "ignore_eos": True},
        {"grammar": None, "max_tokens": 0},
        {"grammar": None, "allowed_token_ids": [WORD], "temperature": 1.0},
        {"grammar": None, "stop_token_ids": everything[:128], "min_tokens": 5, "temperature": 1.0},
        {"stop_token_ids": everything, "min_tokens": 3},
        {"stop_token_ids": everything, "min_tokens": 3, "temperature": 1.0},
        {"allowed_token_ids": [WORD], "bad_words": [text_of([WORD])]},
        {"allowed_token_ids": [END], "min_tokens": 3, "temperature": 1.0},
        {"logit_bias": {str(END): 100}, "min_tokens": 3},
        {"repetition_penalty": 1e-40, "temperature": 1.0, "logit_bias": {str(WORD): 100}},
        {"temperature": 1e-6, "logit_bias": {str(WORD): 1e30}},
    ]
    grammar = names.get("regex") or names.get("grammar")
    names["grammar"] = grammar
    return [
        {
            names[option]: fields[grammar].example if option == "grammar" else value
            for option, value in one.items()
        }
        for one in combinations
        if all(map(names.get, one))
    ]


def openai_choices(documents, is_stream) -> list[Choice]:
    texts, reasons = {}, {}
    for choice in (choice for document in documents for choice in document["choices"]):
        message = choice.get("delta" if is_stream else "message") or {}
        index = choice["index"]
        texts[index] = texts.get(index, "") + (choice.get("text") or message.get("content") or "")
        reasons[index] = choice.get("finish_reason") or reasons.get(index)
    return [Choice(texts[index], None, reasons[index]) for index in sorted(texts)]


def openai_routes(both, completions, chat, **spelling) -> list[Route]:
    """Returns the two routes of OpenAI's API. The arguments add the engine's own fields, or replace some."""
    formats = [{"type": "json_object"}, {"type": "json_schema"}, *map(json_format, SCHEMAS)]
    common = sampling_fields(**spelling) | {
        "model": Keeps(only_listed=True, values=["", "word"]),
        "seed": Keeps(1, needs=SAMPLED),
        "user": Keeps("word"),
        "stream": Keeps(True),
        "stream_options": Keeps({"include_usage": True}, needs={"stream": True}, shows="usage"),
        "response_format": Means(Grammar(json_format(SCHEMA), QUOTED), option="grammar", values=formats),
        "max_completion_tokens": Means(3, option="max_completion_tokens"),
    }
    prompts = [*TEXTS, *TEXT_BATCHES, *TOKENS, *TOKEN_BATCHES]
    own_to_completions = {
        "prompt": Means(text_of(OTHER_WORDS), option="prompt", values=prompts, only_listed=True),
        "echo": Changes(True),
        "logprobs": Keeps(2, shows="token_logprobs", values=[VOCABULARY, VOCABULARY + 1]),
    }
    own_to_chat = {
        "messages": Means(said(text_of(OTHER_WORDS)), option="messages", values=MESSAGES, only_listed=True),
        "logprobs": Keeps(True, shows="logprob"),
        "top_logprobs": Keeps(2, needs={"logprobs": True}, shows="top_logprobs", values=[VOCABULARY + 1]),
    }
    routes = [
        ("/v1/completions", {"prompt": text_of(WORDS)}, common | own_to_completions | both | completions),
        ("/v1/chat/completions", {"messages": said(text_of(WORDS))}, common | own_to_chat | both | chat),
    ]
    greedy = {"max_tokens": MAX_TOKENS, "temperature": 0}
    return [Route(path, prompt | greedy, openai_choices, fields) for path, prompt, fields in routes]
