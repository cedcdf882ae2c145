"""The parts of the shared engine suite. The tests' own process imports no engine."""
