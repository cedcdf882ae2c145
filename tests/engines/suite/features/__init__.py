"""The tests of deployment features, which run for every engine that has the feature."""
