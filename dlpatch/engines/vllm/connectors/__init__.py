"""vLLM's generic KV connectors, and a user's own, on the caches of the vendor's kernels."""
