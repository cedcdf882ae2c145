"""Real images through the chat API."""

import base64
import io

import numpy as np
import pytest

from dlpatch.engines.shared.features import VISION
from tests.engines.harness import text
from tests.engines.harness.checks import compare
from tests.engines.harness.models import checkpoint
from tests.engines.harness.models.tokenizer import SPECIAL_IDS
from tests.engines.harness.protocol import Options, Sampling


def picture(height, width, seed):
    """Returns an image. Its sides must be multiples of 28, so that no resizing affects the comparison."""
    tiles = np.random.RandomState(seed).randint(0, 256, (height // 7, width // 7, 3), dtype=np.uint8)
    return tiles.repeat(7, axis=0).repeat(7, axis=1)


def as_content(image):
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def assert_sees(server, images):
    question = {"type": "text", "text": text.decode(server.model, text.random_prompt(9, len(images)))}
    messages = [{"role": "user", "content": [*map(as_content, images), question]}]
    (completion,) = server.endpoint("chat").complete([], Sampling(16, logprobs=3), messages=messages)

    sizes = iter(image.shape[0] * image.shape[1] // 28**2 for image in images)
    prompt = []
    for token in text.chat_prompt(server.model, messages):
        prompt += [token] * (next(sizes) if token == SPECIAL_IDS["<|image_pad|>"] else 1)
    assert len(completion.tokens) == 16
    compare.assert_greedy(server.model, prompt, completion, server.dtype, images)


def assert_answers_about_images(target, family, **changes):
    """Checks a server's answers about images. Engines' own tests call it to try padded vision heads."""
    options = Options(checkpoint(family), target.dtypes[0], cache_tokens=2048, max_length=512, **changes)
    with target.serve(options) as server:
        assert_sees(server, [picture(84, 140, seed=1)])
        # The same tokens with another picture: a cached prefix must not stand in for it.
        assert_sees(server, [picture(84, 140, seed=2)])
        assert_sees(server, [picture(56, 56, seed=3), picture(112, 84, seed=4)])
        assert_sees(server, [])
        assert "vision_attention" in server.observed.ops()
        if target.simulate and not changes:
            target.assert_fused(server, {"vision_attention"})


@pytest.mark.parametrize(
    "family",
    [name if name == "qwen2_5_vl" else pytest.param(name, marks=pytest.mark.long) for name in VISION],
)
def test_images(target, family):
    assert_answers_about_images(target, family)
