"""Routes that give the probabilities of labels, and no text."""
