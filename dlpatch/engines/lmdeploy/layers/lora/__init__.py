"""LoRA on the kernels. lmdeploy keeps its own layers, and says which adapter each sequence has."""
