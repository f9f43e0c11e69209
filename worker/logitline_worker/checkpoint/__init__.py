"""A model as it was saved: its config, its vocabulary and its tensors."""
