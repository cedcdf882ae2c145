"""Drives vLLM's own model runner, from 0.34 on: its caches, its forward pass and its failed requests."""
