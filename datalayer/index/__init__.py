"""Where each example's ids are and how many there are, from one scan of each shard."""
