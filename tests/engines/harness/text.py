"""Prompts, and the tokens of a text, without transformers."""

import json
import random
from functools import cache
from pathlib import Path

from tests.engines.harness.models.tokenizer import ANSWER_IDS


def random_prompt(length, seed) -> list[int]:
    """Returns word tokens of the tiny tokenizer. Any larger vocabulary has these ids too."""
    return random.Random(f"{seed}:{length}").choices(ANSWER_IDS, k=length)


def encode(model, text) -> list[int]:
    return _tokenizer(model).encode(text, add_special_tokens=False).ids


def decode(model, tokens) -> str:
    return _tokenizer(model).decode(tokens)


def token_id(model, token) -> int:
    """Returns the id of a token, which a server spells as its text or as it stands in the vocabulary."""
    (only,) = encode(model, token.replace("Ġ", " "))
    return only


def chat_prompt(model, messages) -> list[int]:
    import jinja2

    template = json.loads((Path(model) / "tokenizer_config.json").read_text())["chat_template"]
    return encode(model, jinja2.Template(template).render(messages=messages, add_generation_prompt=True))


@cache
def _tokenizer(model):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{model}/tokenizer.json")
