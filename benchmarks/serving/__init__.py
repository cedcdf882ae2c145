"""Serving speed on the cpu vendor, beside vLLM's own CPU backend and llama.cpp. See docs/performance.md."""
