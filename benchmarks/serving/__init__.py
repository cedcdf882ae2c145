"""Measures serving speed on the cpu vendor, beside vLLM's own CPU backend and llama.cpp.

docs/reference/performance.md has the figures and the method.
"""
