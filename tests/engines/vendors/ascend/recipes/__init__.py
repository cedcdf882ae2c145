"""Measures how many of vllm-ascend's launch recipes are served rightly. `__main__.py` is the command."""
