"""The vLLM adapter. It brings a platform, a worker and a model runner, so it needs few patches."""
