"""PyTorch's CUDA memory snapshots."""
