"""Patches for the model families that need more than attention over a paged cache."""
