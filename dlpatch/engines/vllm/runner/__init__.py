"""Running one step of vLLM: its batch and its graphs."""
