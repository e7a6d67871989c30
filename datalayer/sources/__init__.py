"""Corpora as users have them, each of which gives shards."""
