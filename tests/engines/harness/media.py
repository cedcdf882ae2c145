"""Questions about images, videos and sounds, in a form that no engine owns.

An engine that takes them has `tests/engines/ENGINE_tests/towers/driver.py`, with:

- `ARGUMENTS`, which its offline API needs beyond `Options`;
- `ask(engine, model, questions, sampling)`, which runs in the child. It submits all questions at once, and
  returns a `Completion` for each;
- perhaps `LAYOUTS`: by model type, a function from a checkpoint's folder to one that the engine can read.
"""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.engines.harness import text

FRAMES_A_SECOND = 2
SAMPLES_A_SECOND = 16_000


@dataclass(frozen=True, eq=False)
class Part:
    kind: str  # "text", "image", "video" or "audio"
    value: str | np.ndarray  # uint8 [height, width, 3] or [frames, height, width, 3], or float32 [samples]


class Question:
    """One turn of a user."""

    def __init__(self, *parts: Part):
        self.parts = parts

    def all(self, kind) -> list[np.ndarray]:
        return [part.value for part in self.parts if part.kind == kind]

    def prompt(self, model) -> str:
        """Returns the text that the chat template makes, with one placeholder for each item."""
        import jinja2

        content = [{"type": part.kind, "text": part.value} for part in self.parts]
        template = json.loads((Path(model) / "tokenizer_config.json").read_text())["chat_template"]
        messages = [{"role": "user", "content": content}]
        return jinja2.Template(template).render(messages=messages, add_generation_prompt=True)

    def messages(self) -> list[dict]:
        """Returns it as OpenAI's chat API takes it. It must have only text and images."""
        return [{"role": "user", "content": [_content(part) for part in self.parts]}]


def words(model, count, seed) -> Part:
    return Part("text", text.decode(model, text.random_prompt(count, seed)))


def image(model, rows, columns, seed) -> Part:
    """Returns an image of so many merged patches, which most processors then need not resize."""
    return Part("image", _frames(model, 1, rows, columns, seed)[0])


def video(model, frames, rows, columns, seed) -> Part:
    return Part("video", _frames(model, frames, rows, columns, seed))


def sound(seconds, seed) -> Part:
    """Returns a tone whose pitch jumps ten times a second."""
    pitches = np.random.RandomState(seed).uniform(100, 4000, round(10 * seconds))
    phase = 2 * np.pi * pitches.repeat(SAMPLES_A_SECOND // 10).cumsum() / SAMPLES_A_SECOND
    return Part("audio", (0.5 * np.sin(phase)).astype(np.float32))


def video_metadata(frames) -> dict:
    """Returns transformers' description of a video of which every frame is used."""
    count = len(frames)
    return {
        "fps": float(FRAMES_A_SECOND),
        "duration": count / FRAMES_A_SECOND,
        "total_num_frames": count,
        "frames_indices": list(range(count)),
        "video_backend": "opencv",
    }


def _frames(model, count, rows, columns, seed):
    config = json.loads((Path(model) / "config.json").read_text())
    patch = np.ravel(config.get("thinker_config", config)["vision_config"].get("patch_size", 16))[0]
    tiles = np.random.RandomState(seed).randint(0, 256, (count, 4 * rows, 4 * columns, 3), dtype=np.uint8)
    return tiles.repeat(patch // 2, axis=1).repeat(patch // 2, axis=2)


def _content(part):
    from PIL import Image

    if part.kind == "text":
        return {"type": "text", "text": part.value}
    file = io.BytesIO()
    Image.fromarray(part.value).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
