"""Moves the cache of a prompt from a prefill node to a decode node. It knows no engine."""
