"""The layers that keep a recurrent state."""
