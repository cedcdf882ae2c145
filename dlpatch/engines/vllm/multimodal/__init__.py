"""What images, videos and sounds ask of the scheduler and the decoder. `layers.towers` has the towers."""
