"""Patches for expert, data and pipeline parallelism, and for the ways to launch their ranks."""
