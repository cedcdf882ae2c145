"""The published models that hold a SigLIP tower leave out its pooling head, and SGLang has none."""

PUBLISHED = {"siglip_vision_model": {"vision_use_head": False}}
