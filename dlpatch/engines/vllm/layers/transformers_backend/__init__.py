"""Puts the modules of transformers, which vLLM's Transformers backend runs, on the kernels."""
