"""Settings: how they are checked, read from config files, and reloaded when such a file is edited during a run."""
