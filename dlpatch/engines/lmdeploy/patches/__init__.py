"""Patches that put lmdeploy on the vendor's device. They import torch and lmdeploy only when they run."""
