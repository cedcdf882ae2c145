"""lmdeploy's layer implementations, on the op contracts. Each takes the arguments of its builder."""
