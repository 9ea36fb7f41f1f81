"""Set a clone up, keep its hooks and filter in repair, and take them out again."""
