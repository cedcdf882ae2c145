"""The ops of layers that keep a state of fixed size instead of a cache of tokens."""
