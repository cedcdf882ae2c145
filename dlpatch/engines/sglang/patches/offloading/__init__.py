"""Patches for sleep, new weights and offloading. `memory/` has the code behind them."""
