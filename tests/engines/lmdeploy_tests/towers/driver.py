"""How the shared suite asks lmdeploy about images, videos and sounds. See `harness.media`."""

import asyncio
import base64
import io
from unittest import mock

import numpy as np

from tests.engines.harness import media
from tests.engines.lmdeploy_tests.driver import async_engine_of, completion_of, generation_config, outputs

ARGUMENTS = {}


def ask(engine, model, questions, sampling):
    return answers(engine, [messages(question) for question in questions], sampling)


def answers(engine, chats, sampling):
    async def answer(chat):
        parts = await outputs(async_engine_of(engine), None, generation_config(sampling), chat)
        return completion_of(parts, sampling)

    async def answer_all():
        return await asyncio.gather(*map(answer, chats))

    with mock.patch("lmdeploy.serve.processors.multimodal.AudioMediaIO", RawSamples):
        return asyncio.run_coroutine_threadsafe(answer_all(), engine.internal_thread.loop).result()


class RawSamples:
    """Reads a sound in place of librosa, which dlpatch does not install."""

    def load_base64(self, media_type, data):
        return np.frombuffer(base64.b64decode(data), np.float32), media.SAMPLES_A_SECOND


def messages(question):
    return [{"role": "user", "content": [_content(part) for part in question.parts]}]


def _content(part):
    if part.kind == "text":
        return {"type": "text", "text": part.value}
    if part.kind == "audio":
        url = f"data:audio/raw;base64,{base64.b64encode(part.value.tobytes()).decode()}"
    elif part.kind == "image":
        url = f"data:image/png;base64,{_png(part.value)}"
    else:
        # lmdeploy takes these frames in any format of images, at two a second. PNG keeps every pixel.
        url = f"data:video/jpeg;base64,{','.join(map(_png, part.value))}"
    return {"type": f"{part.kind}_url", f"{part.kind}_url": {"url": url}}


def _png(frame):
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
