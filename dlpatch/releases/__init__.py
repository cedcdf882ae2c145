"""The supported engine releases, as releases.toml states them."""
