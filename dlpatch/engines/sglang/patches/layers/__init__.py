"""Patches for the kinds of layer that only some models have."""
