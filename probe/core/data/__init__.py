"""The parts that the `data` and `loss` monitors are built from."""
