"""Reads a release from its source, without importing it."""
