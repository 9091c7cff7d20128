"""Other diagnostics: the form of an adapter, and the adapters that ship."""
