"""Training engines that keep a model's parameters in flat buffers, or as master copies."""
