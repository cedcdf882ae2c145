"""vLLM's layers on the op contracts."""
