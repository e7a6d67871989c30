"""The readers behind Table, one for each format."""
