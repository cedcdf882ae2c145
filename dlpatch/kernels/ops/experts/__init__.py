"""The ops of a mixture of experts."""
