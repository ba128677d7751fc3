"""Settings, schema, session, abstract monitors and the protocols that adapters and exporters fill."""
