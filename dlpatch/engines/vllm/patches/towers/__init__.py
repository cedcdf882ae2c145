"""Patches of the towers that encode images, videos and sounds."""
