"""Code that observes batches, data loaders and losses."""
