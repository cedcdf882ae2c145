"""Declarations by topic. They import neither torch nor lmdeploy until a patch runs."""
