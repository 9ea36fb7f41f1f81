"""The commands. They parse arguments, ask and print; the other packages do the work."""
