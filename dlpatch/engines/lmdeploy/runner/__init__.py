"""Running one step of lmdeploy: its batch and its graphs."""
