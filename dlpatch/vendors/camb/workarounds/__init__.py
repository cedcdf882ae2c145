"""Patches that concern Cambricon and one engine. Each engine's module declares a pack."""
