"""What an engine takes of its machine: memory for the cache, sockets and processes."""
