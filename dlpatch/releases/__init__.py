"""Lists the supported engine releases, their support windows, and how each release was verified."""
