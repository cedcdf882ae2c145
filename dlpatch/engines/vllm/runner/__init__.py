"""The model runner, which takes a step from the scheduler's output to sampled tokens."""
