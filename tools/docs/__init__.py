"""Generates the tables of the docs from the code and the data files."""
