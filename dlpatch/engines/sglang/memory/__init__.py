"""Memory that leaves the device and comes back: sleep, new weights, and offloading."""
