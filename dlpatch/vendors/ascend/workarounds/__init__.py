"""Patches that concern Ascend and one engine. Each engine's module declares a pack."""
