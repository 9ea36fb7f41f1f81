"""Move sessions: export and import between the agents' stores and the vault, push and fetch between it and a remote."""
