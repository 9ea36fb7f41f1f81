"""Carry a checkout's unpushed commits and uncommitted changes to the user's other machines, encrypted."""

from git_agentsync.work.sending import send

__all__ = ["send"]
