"""Draws requests from a server's own schema, and sends them beside an ordinary one."""
