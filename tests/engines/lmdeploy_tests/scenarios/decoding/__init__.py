"""Speculation, diffusion models and MemDecode."""
