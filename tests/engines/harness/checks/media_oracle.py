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

    def logits(self, folder, question, answer, dtype):
        import torch
        from torch.nn.functional import pad

        model, inputs = _model(folder, dtype), _inputs(folder, question)
        for name, value in inputs.items():
            if name.startswith(("pixel_values", "input_features")):
                inputs[name] = value.to(model.dtype)
        prompt, given = inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.long)
        inputs["input_ids"] = torch.cat((prompt, given), 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for name in inputs.keys() & _TOKEN_TYPES:
            inputs[name] = pad(
                inputs[name], (0, given.shape[1]), value=model.config.model_type == "paligemma"
            )
        if model.config.model_type == "gemma4_unified":
            inputs["attention_mask"] = _masks_of_generation(model, inputs)
        with torch.inference_mode():
            if model.config.model_type == "gemma4" and question.all("video"):
                _encode_gemma4_videos(model, inputs, question.all("video"))
            return model(**inputs, use_cache=False).logits[0, prompt.shape[1] - 1 :].float().numpy()

    def transcript_logits(self, folder, question, prompt, answer):
        """Returns the same for an encoder-decoder, whose encoder gets the question's one sound."""
        import torch

        heard = _processor(folder)(
            question.all("audio"), sampling_rate=media.SAMPLES_A_SECOND, return_tensors="pt"
        )
        with torch.inference_mode():
            tokens = torch.tensor([[*prompt, *answer[:-1]]])
            output = _model(folder)(heard["input_features"], decoder_input_ids=tokens, use_cache=False)
        return output.logits[0, len(prompt) - 1 :].numpy()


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


def _masks_of_generation(model, inputs):
    """Returns the masks that `generate` uses. The model's `forward` alone would make Gemma 3's."""
    import torch

    tokens, seen, kinds = (inputs[name] for name in ("input_ids", "attention_mask", "mm_token_type_ids"))
    like, positions = torch.zeros(*tokens.shape, 1, dtype=model.dtype), torch.arange(tokens.shape[1])[None]
    return model.create_masks_for_generate(model.config, like, seen, None, positions, kinds)


def _encode_gemma4_videos(model, inputs, videos):
    """Some releases lose the count of frames between the processor and the tower, which demands it."""
    import torch

    given = inputs.pop("pixel_values_videos"), inputs.pop("video_position_ids")
    counts = inputs.pop("num_frames_per_video", torch.tensor([len(video) for video in videos]))
    inputs["mm_encoder_outputs"] = {"video": model.model.get_video_features(*given, counts, return_dict=True)}


@lru_cache(maxsize=1)
def _processor(folder):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(folder, trust_remote_code=False)


@lru_cache(maxsize=2)
def _model(folder, dtype="float32"):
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
        folder, dtype=getattr(torch, dtype), attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(loading.values()), f"{folder} is not a checkpoint of its architecture: {loading}"
    runpy.run_path(str(CORRECTIONS))["correct"](model)
    return getattr(model, "thinker", model).eval()


if __name__ == "__main__":
    hide_device_libraries()
    # Processors need its transforms, and `dlpatch install` has made it load.
    del sys.modules["torchvision"], sys.modules["timm"]
    gc.set_threshold(50_000)
    answer_calls(sys.argv[-1], Oracle())
