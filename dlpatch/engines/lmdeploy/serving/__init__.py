"""Checks and clean-up around the requests that lmdeploy serves."""
