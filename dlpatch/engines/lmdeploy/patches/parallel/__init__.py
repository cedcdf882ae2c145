"""The patches for data and expert parallelism."""
