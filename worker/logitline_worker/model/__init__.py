"""From a checkpoint to the two programs that run it."""
