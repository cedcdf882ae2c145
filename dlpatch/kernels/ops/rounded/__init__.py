"""Caches of few bits that need no calibration: each row of a head carries its own factors."""
