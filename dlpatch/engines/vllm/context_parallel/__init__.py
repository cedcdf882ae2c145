"""Decode context parallelism: the ranks of a group share out the tokens of every cache."""
