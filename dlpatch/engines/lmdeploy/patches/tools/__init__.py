"""Patches for the commands of lmdeploy that start no engine."""
