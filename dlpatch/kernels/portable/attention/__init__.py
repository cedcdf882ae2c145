"""Attention over the paged cache, in all its forms, on one kernel. The indexer is here too."""
