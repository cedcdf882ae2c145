"""Finds wheels on the user's package indexes, and fetches the parts of them that are needed."""
