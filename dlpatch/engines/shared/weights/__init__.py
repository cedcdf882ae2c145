"""Makes sure that a model gets all of its checkpoint, and that the checkpoint fills all of the model."""
