"""Scenarios in which no request may end the engine or change another."""
