"""The lmdeploy adapter. `patches` and `fixes` declare it, and the other modules load with the engine."""
