"""Diagnosis. Rules read only what is stored, so a live run and its files get the same verdict."""
