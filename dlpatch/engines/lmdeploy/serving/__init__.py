"""Checks, logits processors and clean-up for the requests that lmdeploy serves."""
