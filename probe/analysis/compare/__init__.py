"""Compares two runs, to find where they diverge and why."""
