"""The sampling rules, for every back end: what to ask of a row of logits, given the ids so far."""
