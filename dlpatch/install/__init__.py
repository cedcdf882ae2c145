"""Installs an engine's official wheel with the dependencies that a vendor needs."""
