"""The ways to start recording: `attach`, the trainer callbacks' base, and the automatic probe of `trainprobe run`."""
