"""The files of a run: their layout, how they are written, and how they are read."""
