"""Decode context parallelism: attention over caches whose tokens the ranks share out."""
