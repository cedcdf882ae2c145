"""Model classes made of vLLM's layers."""
