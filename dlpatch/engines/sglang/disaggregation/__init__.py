"""Moves a prompt's cache from a prefill node to a decode node."""
