"""How the shared suite asks vLLM about images, videos and sounds. `harness.media` describes this module."""

from tests.engines.harness import media
from tests.engines.vllm_tests.driver import completion, parameters
from tests.engines.vllm_tests.towers import kimi

# Where no step may end inside a video, the longest must fit into one.
ARGUMENTS = {"limit_mm_per_prompt": {"video": {"count": 1, "num_frames": 4}}, "trust_remote_code": True}
LAYOUTS = {"kimi_k25": kimi.published_k25}
# What vLLM's server writes for the one chunk that a video of four frames is to Kimi-K2.5.
_FIRST_CHUNK = "00:00:00.000<|media_begin|>video<|media_content|><|media_pad|><|media_end|>"


def ask(engine, model, questions, sampling):
    make = _in_chunks if engine.model_config.hf_config.model_type == "kimi_k25" else _by_kind
    prompts = [make(question, question.prompt(model)) for question in questions]
    outputs = engine.generate(prompts, parameters(sampling), use_tqdm=False)
    return [completion(output.outputs[0], output) for output in outputs]


def _by_kind(question, prompt):
    from PIL import Image

    as_given = {"do_sample_frames": False}
    data = {
        "image": [Image.fromarray(image) for image in question.all("image")],
        "video": [(video, media.video_metadata(video) | as_given) for video in question.all("video")],
        "audio": [(sound, media.SAMPLES_A_SECOND) for sound in question.all("audio")],
    }
    return {"prompt": prompt, "multi_modal_data": {kind: items for kind, items in data.items() if items}}


def _in_chunks(question, prompt):
    from PIL import Image

    chunks = [
        {"type": "image", "image": Image.fromarray(part.value)}
        if part.kind == "image"
        else {"type": "video_chunk", "video_chunk": list(map(Image.fromarray, part.value))}
        for part in question.parts
        if part.kind != "text"
    ]
    prompt = prompt.replace("<|kimi_k25_video_placeholder|>", _FIRST_CHUNK)
    return {"prompt": prompt, "multi_modal_data": {"vision_chunk": chunks} if chunks else {}}
