"""Stands for the code in Moonshot's checkpoints. It puts transformers' processors behind their interface.

`kimi` copies this file into a checkpoint, from where vLLM loads it.
"""

import torch
from transformers import BatchFeature, Kimi_K25ImageProcessor, Kimi_K25Processor


class ChunkProcessor(Kimi_K25ImageProcessor):
    """Kimi-K2.5's, which takes images and chunks of a video."""

    num_frames_per_chunk = 4

    def media_tokens_calculator(self, media):
        width, height = _frames(media)[0].size
        return self.get_number_of_image_patches(height, width, {}) // self.merge_size**2

    def preprocess(self, medias, return_tensors=None, **options):
        pixels, grids = [], []
        for frames in map(_frames, medias):
            inputs = super().preprocess(frames, return_tensors="pt", **options)
            pixels.append(inputs["pixel_values"])
            grids.append([len(frames), *inputs["image_grid_thw"][0, 1:].tolist()])
        return BatchFeature({"pixel_values": torch.cat(pixels), "grid_thws": torch.tensor(grids)})


class KimiVLProcessor(Kimi_K25Processor):
    def __call__(self, *args, **kwargs):
        inputs = super().__call__(*args, **kwargs)
        if "image_grid_thw" in inputs:
            inputs["image_grid_hws"] = inputs.pop("image_grid_thw")[:, 1:]
        return inputs


def _frames(media):
    return [media["image"]] if media["type"] == "image" else media["video_chunk"]
