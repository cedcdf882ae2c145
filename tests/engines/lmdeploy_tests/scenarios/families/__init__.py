"""The model families that need more than attention over a paged cache."""
