"""The processors of the models with towers: their files, with the tokens that published checkpoints have."""

from dataclasses import dataclass, field, replace

from tests.engines.harness.models.tokenizer import SPECIAL_IDS, tokenizer_files

# A processor's tokens take these ids in turn: the start and the end of an image, an image's own token, that
# of a video, and then those of bare words, in which no model answers.
_IDS = [
    *(SPECIAL_IDS[f"<|{name}|>"] for name in ("vision_start", "vision_end", "image_pad", "video_pad")),
    *range(SPECIAL_IDS["<|endoftext|>"] - 1, 480, -1),
]
# Published files state these, and some engines read them there.
_PIXELS = {"do_rescale": True, "do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_UNIT_PIXELS = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}


@dataclass(frozen=True)
class Processor:
    name: str
    tokens: list[str]
    #: What the chat template writes for an "image", a "video" or an "audio".
    placeholders: dict[str, str]
    #: The class and the settings of its `image_processor`, `video_processor` and `feature_extractor`.
    parts: dict[str, tuple[str, dict]]
    settings: dict = field(default_factory=dict)
    #: The tokenizer's attributes, and the fields of the model's config, that name one of the tokens.
    attributes: dict[str, str] = field(default_factory=dict)
    config_ids: dict[str, str] = field(default_factory=dict)
    #: What the chat template writes before and after a turn.
    turn: tuple[str, str] = ("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n")

    @property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens, _IDS, strict=False))

    def changed_config(self, config) -> dict:
        ids = {name: self.ids[token] for name, token in self.config_ids.items()}
        if "thinker_config" in config:
            return config | {"thinker_config": config["thinker_config"] | ids}
        return config | ids

    def files(self) -> dict:
        """Returns the JSON files of the tokenizer and the processor, by name."""
        files, named = self._tokenizer_files(), {"processor_class": self.name}
        parts = {
            part: {f"{part}_type": kind, **({} if part == "feature_extractor" else _PIXELS), **settings}
            for part, (kind, settings) in self.parts.items()
        }
        files["processor_config.json"] = named | self.settings | parts
        files["preprocessor_config.json"] = (
            named | parts.get("feature_extractor", {}) | parts.get("image_processor", {})
        )
        if "video_processor" in parts:
            files["video_preprocessor_config.json"] = named | parts["video_processor"]
        return files | {"chat_template.json": {"chat_template": self._template()}}

    def _tokenizer_files(self):
        files, by_id = tokenizer_files(), {id_: token for token, id_ in self.ids.items()}
        model, added = (files["tokenizer.json"][name] for name in ("model", "added_tokens"))
        model["vocab"] = {by_id.get(id_, token): id_ for token, id_ in model["vocab"].items()}
        model["merges"] = [merge for merge in model["merges"] if merge.replace(" ", "") in model["vocab"]]
        added[:] = [
            added[0] | {"id": id_, "content": token, "special": not token.isspace()}
            for token, id_ in model["vocab"].items()
            if id_ in by_id or token in SPECIAL_IDS
        ]
        files["tokenizer_config.json"] |= {"chat_template": self._template(), **self.attributes}
        if self.attributes:
            files["tokenizer_config.json"]["extra_special_tokens"] = self.attributes
        return files

    def _template(self):
        items = "".join(
            f"{{% elif '{kind}' in content['type'] %}}{{{{ {placeholder!r} }}}}"
            for kind, placeholder in self.placeholders.items()
        )
        return (
            f"{{% for message in messages %}}{{{{ {self.turn[0]!r} }}}}"
            "{% if message['content'] is string %}{{ message['content'] }}"
            "{% else %}{% for content in message['content'] %}"
            f"{{% if content['type'] == 'text' %}}{{{{ content['text'] }}}}{items}{{% endif %}}"
            f"{{% endfor %}}{{% endif %}}{{{{ {self.turn[1]!r} }}}}{{% endfor %}}"
        )


def _areas(patch, frames=1):
    """Returns the settings by which a frame becomes 4 to 64 tokens."""
    token = (2 * patch) ** 2
    size = {"shortest_edge": 4 * token, "longest_edge": 64 * token * frames}
    return {"patch_size": patch, "merge_size": 2, "temporal_patch_size": 2, "size": size}


def _square(side):
    return {"size": {"height": side, "width": side}}


_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_PLACES = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
_QWEN3_VL = Processor(
    "Qwen3VLProcessor",
    _QWEN_TOKENS,
    _QWEN_PLACES,
    {
        "image_processor": ("Qwen2VLImageProcessor", _areas(16)),
        "video_processor": ("Qwen3VLVideoProcessor", _areas(16, frames=4)),
    },
)
_GLM4V = Processor(
    "Glm4vProcessor",
    [
        *("<|begin_of_image|>", "<|end_of_image|>", "<|image|>", "<|video|>"),
        *("<|begin_of_video|>", "<|end_of_video|>"),
    ],
    {kind: f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")},
    {
        "image_processor": ("Glm4vImageProcessor", _areas(14, frames=2)),
        "video_processor": ("Glm4vVideoProcessor", _areas(14, frames=4)),
    },
    config_ids={"video_start_token_id": "<|begin_of_video|>", "video_end_token_id": "<|end_of_video|>"},
)
_GEMMA4_ATTRIBUTES = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "video_token": "<|video|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
_GEMMA4 = Processor(
    "Gemma4Processor",
    list(_GEMMA4_ATTRIBUTES.values()),
    {"image": "<|image|>", "video": "<|video|>"},
    {
        "image_processor": (
            "Gemma4ImageProcessor",
            {"max_soft_tokens": 70, "do_normalize": False} | _UNIT_PIXELS,
        ),
        "video_processor": ("Gemma4VideoProcessor", {"num_frames": 4} | _UNIT_PIXELS),
        "feature_extractor": ("Gemma4AudioFeatureExtractor", {}),
    },
    settings={"image_seq_length": 70},
    attributes=_GEMMA4_ATTRIBUTES,
    config_ids={"boa_token_id": "<|audio>", "eoa_token_index": "<audio|>", "audio_token_id": "<|audio|>"},
)
_COHERE_ATTRIBUTES = {
    "boi_token": "<|START_OF_IMG|>",
    "eoi_token": "<|END_OF_IMG|>",
    "image_token": "<|IMG_PATCH|>",
    "img_line_break_token": "<|IMG_LINE_BREAK|>",
}
_SOUNDS = {"feature_extractor": ("WhisperFeatureExtractor", {"feature_size": 128})}
_PIXTRAL = {"image_processor": ("PixtralImageProcessor", {"patch_size": 14, "size": {"longest_edge": 280}})}
_CROPS = {"size": {"shortest_edge": 112}, "crop_size": {"height": 112, "width": 112}}
_CLIP = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
#: The sizes into which LLaVA-NeXT and its successors tile an image.
TILINGS = {"image_grid_pinpoints": [[112, 112], [112, 224]]}
ONE_TILE = {"image_grid_pinpoints": [[112, 112]]}


def _omni(name, tokens, patch):
    roles = ["vision_bos", "vision_eos", "image", "video", "audio_bos", "audio_eos", "audio"]
    start, end, image, video, audio_start, audio_end, audio = tokens
    return Processor(
        name,
        tokens,
        {
            "image": start + image + end,
            "video": start + video + end,
            "audio": audio_start + audio + audio_end,
        },
        {
            "image_processor": ("Qwen2VLImageProcessor", _areas(patch)),
            "video_processor": ("Qwen2VLVideoProcessor", _areas(patch)),
            **_SOUNDS,
        },
        attributes={f"{role}_token": token for role, token in zip(roles, tokens, strict=True)},
        config_ids={
            **{"vision_start_token_id": start, "vision_end_token_id": end, "audio_token_id": audio},
            **{"audio_start_token_id": audio_start, "audio_end_token_id": audio_end},
        },
    )


def _llava(name, parts, settings):
    return Processor(name, [*_QWEN_TOKENS[:2], "<image>", "<video>"], {"image": "<image>"}, parts, settings)


_QWEN3_OMNI = _omni(
    "Qwen3OmniMoeProcessor", [*_QWEN_TOKENS, "<|audio_start|>", "<|audio_end|>", "<|audio_pad|>"], patch=16
)

PROCESSORS = {
    **dict.fromkeys(["qwen3_omni_moe", "qwen3_omni_moe_thinker"], _QWEN3_OMNI),
    "qwen2_5_omni_thinker": _omni(
        "Qwen2_5OmniProcessor",
        [
            f"<|{name}|>"
            for name in ["vision_bos", "vision_eos", "IMAGE", "VIDEO", "audio_bos", "audio_eos", "AUDIO"]
        ],
        patch=14,
    ),
    "qwen2_audio": Processor(
        "Qwen2AudioProcessor",
        ["<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"],
        {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"},
        _SOUNDS,
        config_ids={"audio_token_index": "<|AUDIO|>"},
    ),
    "llava": _llava("LlavaProcessor", {"image_processor": ("CLIPImageProcessor", _CROPS)}, _CLIP),
    "llava_next": _llava(
        "LlavaNextProcessor", {"image_processor": ("LlavaNextImageProcessor", _CROPS | TILINGS)}, _CLIP
    ),
    "llava_onevision": _llava(
        "LlavaOnevisionProcessor",
        {
            "image_processor": ("LlavaOnevisionImageProcessor", _square(112) | ONE_TILE),
            "video_processor": ("LlavaOnevisionVideoProcessor", _square(112)),
        },
        {"num_image_tokens": 64, "vision_feature_select_strategy": "full"},
    ),
    "idefics3": Processor(
        "Idefics3Processor",
        ["<fake_token_around_image>", "<end_of_utterance>", "<image>", "<global-img>"],
        {"image": "<image>"},
        {
            "image_processor": (
                "Idefics3ImageProcessor",
                {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 112}},
            )
        },
        settings={"image_seq_len": 16},
    ),
    "cohere2_vision": Processor(
        "Cohere2VisionProcessor",
        list(_COHERE_ATTRIBUTES.values()),
        {"image": "<|IMG_PATCH|>"},
        {
            "image_processor": (
                "Cohere2VisionImageProcessor",
                _square(112) | {"patch_size": 4, "max_patches": 4},
            )
        },
        attributes=_COHERE_ATTRIBUTES,
    ),
    "paligemma": Processor(
        "PaliGemmaProcessor",
        ["<bos>", "<|vision_end|>", "<image>", "\n"],
        # The processor puts the image first.
        {"image": ""},
        {"image_processor": ("SiglipImageProcessor", _square(112) | {"image_seq_length": 64})},
        attributes={"image_token": "<image>", "bos_token": "<bos>"},
        turn=("", ""),
    ),
    "exaone4_5": Processor(
        "Exaone4_5_Processor",
        ["<vision>", "</vision>", "<|image_pad|>", "<|video_pad|>"],
        {kind: f"<vision><|{kind}_pad|></vision>" for kind in ("image", "video")},
        {
            "image_processor": ("Qwen2VLImageProcessor", _areas(14)),
            "video_processor": ("Qwen2VLVideoProcessor", _areas(14)),
        },
    ),
    "llama4": Processor(
        "Llama4Processor",
        [
            *("<|image_start|>", "<|image_end|>", "<|patch|>", "<|image|>"),
            *("<|tile_x_separator|>", "<|tile_y_separator|>"),
        ],
        {"image": "<|image|>"},
        {"image_processor": ("Llama4ImageProcessor", _square(112) | {"max_patches": 4})},
    ),
    "glm_ocr": replace(
        _GLM4V,
        name="Glm46VProcessor",
        parts={part: (kind.replace("4v", "46V"), given) for part, (kind, given) in _GLM4V.parts.items()},
    ),
    "gemma4_unified": replace(
        _GEMMA4,
        name="Gemma4UnifiedProcessor",
        parts={part: (kind.replace("4", "4Unified"), given) for part, (kind, given) in _GEMMA4.parts.items()},
    ),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _QWEN3_VL),
    **dict.fromkeys(["glm4v", "glm4v_moe"], _GLM4V),
    "kimi_k25": Processor(
        "Kimi_K25Processor",
        [
            *("<|media_begin|>", "<|media_end|>", "<|media_pad|>", "<|kimi_k25_video_placeholder|>"),
            "<|media_content|>",
        ],
        {
            "image": "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
            "video": "<|kimi_k25_video_placeholder|>",
        },
        {
            "image_processor": ("Kimi_K25ImageProcessor", {"max_patches": 256}),
            "video_processor": ("Kimi_K25VideoProcessor", {"max_patches": 256}),
        },
    ),
    "internvl": Processor(
        "InternVLProcessor",
        ["<img>", "</img>", "<IMG_CONTEXT>", "<video>"],
        {"image": "<IMG_CONTEXT>", "video": "<video>"},
        {
            "image_processor": ("GotOcr2ImageProcessor", _square(112) | {"max_patches": 4}),
            "video_processor": ("InternVLVideoProcessor", _square(112)),
        },
        settings={"image_seq_length": 16},
        attributes={
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "context_image_token": "<IMG_CONTEXT>",
            "video_token": "<video>",
        },
    ),
    "gemma3": Processor(
        "Gemma3Processor",
        [
            "<start_of_image>",
            "<end_of_image>",
            "<image_soft_token>",
            *("\n" * count for count in range(1, 5)),
        ],
        {"image": "<start_of_image>"},
        {"image_processor": ("Gemma3ImageProcessor", _square(224))},
        settings={"image_seq_length": 49},
        attributes={
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
    ),
    "gemma4": _GEMMA4,
    "mistral3": Processor(
        "PixtralProcessor",
        ["[IMG_BREAK]", "[IMG_END]", "[IMG]", "<pad>"],
        {"image": "[IMG]"},
        _PIXTRAL,
        settings={"patch_size": 14, "spatial_merge_size": 2},
    ),
}
