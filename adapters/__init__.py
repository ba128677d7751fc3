"""The adapters, which find each framework's tensors and detect its optimizer steps.

Only this package imports a framework, and only one that the process has already loaded.
"""
