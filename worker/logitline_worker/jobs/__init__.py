"""The life of a slot: from a BGEN, through rows of logits, to its lines."""
