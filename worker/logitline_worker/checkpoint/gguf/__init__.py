"""A GGUF file, as the config and the tensors that it was converted from."""
