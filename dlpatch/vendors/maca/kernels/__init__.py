"""The op contracts on MetaX's libraries."""
