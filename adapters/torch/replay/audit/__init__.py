"""What the audit needs of PyTorch."""
