"""The ways to decode in which a step has several tokens, or several models: drafts, blocks and MemDecode."""
