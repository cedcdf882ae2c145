"""The benchmark of recurrent and sparse layers on the cpu vendor. Every figure is a ratio within one run."""
