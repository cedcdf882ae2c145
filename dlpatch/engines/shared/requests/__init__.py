"""What keeps one request from being misread, or from harming the others."""
