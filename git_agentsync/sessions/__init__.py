"""What the commands do with sessions: one module for each."""
