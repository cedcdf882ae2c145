"""Hybrid models whose definitions in vLLM are made of CUDA and Triton kernels throughout.

These are made of vLLM's common layers and dlpatch's ops, and keep the checkpoints' names. They serve text.
"""
