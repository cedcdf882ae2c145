"""Small helpers that every layer may use. They know no pack, vendor or engine."""
