"""Running a step's passes again: to explain a bad step, to see inside a compiled model, and to audit training.

This package sits above recording, which knows it only as an `Extension` of a session.
"""
