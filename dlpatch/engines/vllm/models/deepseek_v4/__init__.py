"""DeepSeek-V4: the decoder that vLLM has for processors, with attention and hyper-connections on the ops."""
