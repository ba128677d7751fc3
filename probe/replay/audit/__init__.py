"""Experiments that run a step again with one thing changed, where the result must stay or change by a known amount."""
