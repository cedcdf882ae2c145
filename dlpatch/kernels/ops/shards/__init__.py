"""Attention over one rank's shard of a cache, whose tokens are dealt out to several ranks."""
