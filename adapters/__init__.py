"""Where each framework keeps its tensors, and how its steps are seen.

Only this package imports a framework, and only one that the process has already loaded.
"""
