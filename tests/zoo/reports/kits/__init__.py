"""Models, data and pieces of loops for the programs. A program depends on the draws of its own kit."""
