"""A byte-level tokenizer of 512 tokens with a chat template, shared by the tiny models."""

import itertools
import string

VOCABULARY_SIZE = 512
SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
SPECIAL_IDS = {token: VOCABULARY_SIZE - len(SPECIAL) + index for index, token in enumerate(SPECIAL)}

# The vocabulary: 256 bytes, each letter after a space, each word after a space, the bare words, SPECIAL.
LETTERS = string.ascii_lowercase
WORDS = [first + second for first, second in itertools.product(LETTERS, "aeiou")][:111]
# The models answer in these alone: none is the start of another, so text and tokens map one to one.
ANSWER_IDS = range(256 + len(LETTERS), 256 + len(LETTERS) + len(WORDS))

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for content in message['content'] %}"
    "{% if content['type'] == 'text' %}{{ content['text'] }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def tokenizer_files():
    symbols = _byte_symbols()
    space = symbols[ord(" ")]
    merged = [*(space + text for text in [*LETTERS, *WORDS]), *WORDS, "zz"]
    vocabulary = [*symbols, *merged, *SPECIAL]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": id_, "content": token, **flags} for token, id_ in SPECIAL_IDS.items()],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {token: id_ for id_, token in enumerate(vocabulary)},
                "merges": [f"{token[:-1]} {token[-1]}" for token in merged],
            },
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "clean_up_tokenization_spaces": False,
            "model_max_length": 2048,
            "chat_template": CHAT_TEMPLATE,
        },
    }


def _byte_symbols():
    """Returns the printable character that byte-level tokenizers write for each byte."""
    stand_ins = itertools.count(256)
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    return [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
