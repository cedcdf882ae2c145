"""The patches for LoRA."""
