"""vLLM's sampling options and logprobs, in plain torch."""
