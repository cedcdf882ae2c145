"""The op contracts on torch_mlu_ops."""
