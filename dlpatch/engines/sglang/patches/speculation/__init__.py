"""Patches for speculative decoding."""
