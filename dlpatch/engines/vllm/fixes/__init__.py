"""Patches for faults of vLLM itself, which occur on any device."""
