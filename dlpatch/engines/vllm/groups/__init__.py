"""Cache groups: layers that keep all tokens, a window or a recurrent state, in one pool of blocks."""
