"""The patches that put vLLM on the vendor's device, one module for each concern."""
