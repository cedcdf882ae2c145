"""Judges the installed engine when it starts."""
