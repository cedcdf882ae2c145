"""What only some models or deployments need from the runner."""
