"""How the shared suite asks SGLang about images, videos and sounds. `harness.media` describes this module."""

import asyncio
import io

from tests.engines.harness import media
from tests.engines.sglang_tests.driver import _completion, _sampling_params

ARGUMENTS = {}


def ask(engine, model, questions, sampling):
    async def answer(question):
        result = await engine.async_generate(
            **(_processed if question.all("video") else _raw)(engine, model, question),
            sampling_params=_sampling_params(sampling),
            return_logprob=True,
            top_logprobs_num=sampling.logprobs,
        )
        return _completion(result, sampling)

    async def answer_all():
        return await asyncio.gather(*map(answer, questions))

    return engine.loop.run_until_complete(answer_all())


def _raw(engine, model, question):
    from PIL import Image

    images = [Image.fromarray(image) for image in question.all("image")]
    sounds = [_as_file(sound) for sound in question.all("audio")]
    return {"prompt": question.prompt(model), "image_data": images or None, "audio_data": sounds or None}


def _as_file(sound):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, sound, media.SAMPLES_A_SECOND, format="WAV", subtype="FLOAT")
    return file.getvalue()


def _processed(engine, model, question):
    """SGLang picks and resizes the frames of a file in its own way, so it gets what the processor makes."""
    videos = question.all("video")
    made = engine.tokenizer_manager.processor(
        text=[question.prompt(model)],
        videos=videos,
        video_metadata=[media.video_metadata(video) for video in videos],
        do_sample_frames=False,
        return_tensors="pt",
    )
    return {"input_ids": made["input_ids"][0].tolist(), "video_data": [dict(made, format="processor_output")]}
