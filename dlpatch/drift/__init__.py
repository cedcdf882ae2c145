"""Writes locks, and checks releases against them. It imports neither torch nor an engine."""
