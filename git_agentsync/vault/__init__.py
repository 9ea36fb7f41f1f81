"""The vault: all the segments that a clone has made or seen."""
