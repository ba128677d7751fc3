"""Starting a probe: `attach`, and the automatic one of `trainprobe run`."""
