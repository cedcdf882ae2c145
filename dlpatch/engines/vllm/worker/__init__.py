"""One rank of vLLM: its device, its memory and its collectives."""
