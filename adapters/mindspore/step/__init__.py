"""Code that finds an optimizer's tensors and observes its steps."""
