"""Sleep and new weights: what the engine decides, and what each rank does."""
