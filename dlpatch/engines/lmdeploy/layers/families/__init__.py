"""The layers that only some model families have."""
