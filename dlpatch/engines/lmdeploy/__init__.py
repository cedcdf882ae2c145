"""The lmdeploy adapter: `pack` and `patches` declare it; the other modules load with the engine."""
