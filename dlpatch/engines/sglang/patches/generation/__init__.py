"""Patches for how tokens are scheduled and chosen."""
