"""The built-in rules, one family per file. Every rule class with an `id` in this folder is registered automatically."""
