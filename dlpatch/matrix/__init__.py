"""Supported releases, seams, lock files and the static check. Imports neither torch nor an engine."""
