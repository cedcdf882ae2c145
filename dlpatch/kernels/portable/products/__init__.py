"""Products with weights: quantised linear layers, experts and LoRA, all on one kernel."""
