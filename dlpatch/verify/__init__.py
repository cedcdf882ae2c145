"""Runs a model in an engine and compares it with transformers. Importing it loads neither of them."""
