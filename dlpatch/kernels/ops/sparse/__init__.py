"""The ops of attention over a few chosen positions."""
