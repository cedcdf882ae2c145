"""The clients that users point at a server. They run only with `--clients`."""
