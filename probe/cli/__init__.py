"""The `trainprobe` command. Each subcommand is thin: it parses, calls the library, and prints."""
