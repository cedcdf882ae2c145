"""LoRA on the kernels. SGLang keeps its own pool of adapters, its layers and its scheduling."""
