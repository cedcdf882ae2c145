"""Tests that others wrote for torch_npu's ops, fetched and run on the simulator by `make outside`."""
