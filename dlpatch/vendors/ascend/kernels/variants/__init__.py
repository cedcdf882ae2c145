"""Attention other than plain causal attention."""
