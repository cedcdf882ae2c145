"""Compares kernels with the reference: on generated cases, in a running engine, and on saved calls."""
