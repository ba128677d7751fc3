"""Code that the PyTorch and MindSpore adapters share."""
