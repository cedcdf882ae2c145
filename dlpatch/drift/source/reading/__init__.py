"""What a name means in a release, read from its syntax trees alone."""
