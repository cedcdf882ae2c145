"""Prefill/decode disaggregation."""

__all__ = ["MARKER"]

#: The only key of an input that is no step. Its value is an event, which the model's loop sets.
MARKER = "dlpatch_reached"
