"""The patching mechanism. It knows no engine, vendor or lock."""
