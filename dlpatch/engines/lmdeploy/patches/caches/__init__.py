"""The patches for other forms of the cache."""
