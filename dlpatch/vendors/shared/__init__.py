"""Code that several vendors use."""
