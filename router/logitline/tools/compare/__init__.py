"""Score one input under two models, and say what changed. docs/comparing.md describes the figures."""
