"""The frozen model runner for vLLM before 0.34. Nothing else may depend on it, and it goes with 0.33."""
