"""Finds what the code of a pack or a plugin uses of an engine, from the source of both."""
