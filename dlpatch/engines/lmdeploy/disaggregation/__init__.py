"""Prefill/decode disaggregation over TCP."""
