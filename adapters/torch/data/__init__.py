"""Reads PyTorch's batches, DataLoaders and losses."""
