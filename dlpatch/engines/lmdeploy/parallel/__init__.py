"""Data and expert parallelism. A replica is one engine, with its own requests and its own ranks."""
