"""Patches for the models whose attention has an indexer."""
