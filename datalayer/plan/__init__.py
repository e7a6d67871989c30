"""Which examples form which batch, worked out from lengths alone."""
