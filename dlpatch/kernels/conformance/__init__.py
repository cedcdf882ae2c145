"""Holds kernels to the reference: on made-up cases, and on calls saved from a real engine."""
