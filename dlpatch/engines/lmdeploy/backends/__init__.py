"""lmdeploy's two ways of asking a backend for a layer's implementation."""
