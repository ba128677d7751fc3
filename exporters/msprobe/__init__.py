"""Reads and writes the CSV files of msprobe's monitor."""
