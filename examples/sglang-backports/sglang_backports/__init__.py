"""Two changes of sglang 0.4.4.post2, for 0.4.4."""
