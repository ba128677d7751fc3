"""Reading and summarising stored runs. Nothing here needs a framework."""
