"""Quantised linear layers and experts."""
