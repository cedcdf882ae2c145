"""The process in which transformers, with its own processor, answers questions. It has no dlpatch."""

import gc
import runpy
import sys
from functools import lru_cache

from packaging.version import Version

from tests.engines.harness import media
from tests.engines.harness.running.processes import ROOT, answer_calls, hide_device_libraries

CORRECTIONS = ROOT / "dlpatch/verify/reference/corrections.py"
# These have a value for each token. An answer's tokens are text, which PaliGemma alone marks with ones.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Oracle:
    def prompt(self, folder, question):
        return _inputs(folder, question)["input_ids"][0].tolist()

    def logits(self, folder, question, answer):
        import torch
        from torch.nn.functional import pad

        model, inputs = _model(folder), _inputs(folder, question)
        prompt, given = inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.long)
        inputs["input_ids"] = torch.cat((prompt, given), 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for name in inputs.keys() & _TOKEN_TYPES:
            inputs[name] = pad(
                inputs[name], (0, given.shape[1]), value=model.config.model_type == "paligemma"
            )
        # Some releases of Gemma 4's processor drop what its model demands.
        if model.config.model_type == "gemma4" and (videos := question.all("video")):
            inputs.setdefault("num_frames_per_video", torch.tensor([len(video) for video in videos]))
        with torch.inference_mode():
            return model(**inputs, use_cache=False).logits[0, prompt.shape[1] - 1 :].float().numpy()


def _inputs(folder, question):
    from PIL import Image

    given = {}
    if images := question.all("image"):
        given["images"] = [[Image.fromarray(image) for image in images]]
    if videos := question.all("video"):
        given |= {"videos": videos, "do_sample_frames": False}
        given["video_metadata"] = [media.video_metadata(video) for video in videos]
    if sounds := question.all("audio"):
        given |= {"audio": sounds, "sampling_rate": media.SAMPLES_A_SECOND}
    inputs = _processor(folder)(text=[question.prompt(folder)], return_tensors="pt", **given)
    return {name: value for name, value in inputs.items() if name not in ("video_metadata", "labels")}


@lru_cache(maxsize=1)
def _processor(folder):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(folder, trust_remote_code=False)


@lru_cache(maxsize=1)
def _model(folder):
    import torch
    import transformers

    # Published checkpoints may spell their architecture without transformers' underscores.
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    name = min(
        (name for name in dir(transformers) if name.replace("_", "") == architecture), default=architecture
    )
    is_new = Version(transformers.__version__) >= Version("5")
    options = {"experts_implementation": "eager"} if is_new else {}
    model, loading = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(loading.values()), f"{folder} is not a checkpoint of its architecture: {loading}"
    runpy.run_path(str(CORRECTIONS))["correct"](model)
    return getattr(model, "thinker", model).eval()


if __name__ == "__main__":
    hide_device_libraries()
    # Processors need its transforms, and `dlpatch install` has made it load.
    del sys.modules["torchvision"]
    gc.set_threshold(50_000)
    answer_calls(sys.argv[-1], Oracle())
