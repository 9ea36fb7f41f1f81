"""Carry coding-agent sessions between computers with git push and git pull."""

__version__ = "2.1.0"
