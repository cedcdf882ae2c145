"""LoRA adapters, for the engines that leave their arithmetic to a backend."""
