"""Patches for the models that have recurrent layers."""
