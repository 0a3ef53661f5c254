"""TensorFlow's and PyTorch's traces."""
