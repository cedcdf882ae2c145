"""What becomes of lmdeploy's options."""
