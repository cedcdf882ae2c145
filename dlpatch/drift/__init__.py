"""Locks, and the static check of a release against them. It imports neither torch nor an engine."""
