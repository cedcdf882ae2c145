"""Tells what an upgrade of an engine breaks in a plugin, from the source of all three."""
