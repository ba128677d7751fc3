"""Recording how a run ends: by an exception, a lack of memory, a signal, a native crash or a hang."""
