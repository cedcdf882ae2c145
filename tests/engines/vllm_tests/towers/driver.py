"""How the shared suite asks vLLM about images, videos and sounds. `harness.media` describes this module."""

from tests.engines.harness import media
from tests.engines.vllm_tests.driver import completion, parameters

ARGUMENTS = {}


def ask(engine, model, questions, sampling):
    prompts = [
        {"prompt": question.prompt(model), "multi_modal_data": _data(question)} for question in questions
    ]
    outputs = engine.generate(prompts, parameters(sampling), use_tqdm=False)
    return [completion(output.outputs[0], output) for output in outputs]


def _data(question):
    from PIL import Image

    as_given = {"do_sample_frames": False}
    data = {
        "image": [Image.fromarray(image) for image in question.all("image")],
        "video": [(video, media.video_metadata(video) | as_given) for video in question.all("video")],
        "audio": [(sound, media.SAMPLES_A_SECOND) for sound in question.all("audio")],
    }
    return {kind: items for kind, items in data.items() if items}
