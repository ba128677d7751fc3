"""The frameworks that have an adapter, by the names of their packages. Each has a folder of that name in `adapters`."""

FRAMEWORKS = ("torch", "mindspore")
