"""Prefill and decode on different nodes, through a KV connector."""
