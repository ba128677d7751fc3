"""Code that observes cell calls, backward passes and single operations."""
