"""Runs one step of lmdeploy, with its batch and its graphs."""
