"""Tools that hold the adapters against the source of their engines."""
