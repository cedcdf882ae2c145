"""Tiny drafters whose drafts are really accepted, and the models that they draft for."""
