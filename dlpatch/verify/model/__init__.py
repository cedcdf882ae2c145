"""Finds, fetches and cuts the checkpoint. It imports no torch."""
