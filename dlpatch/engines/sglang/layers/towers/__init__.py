"""What a model with a vision or audio tower needs beyond its decoder."""
