"""The op contracts, each with its spec and its reference in plain torch."""
