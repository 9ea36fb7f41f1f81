"""Git plumbing. It knows the layout of `.agent_sync/`, and never decrypts."""
