"""Score one input under two models, and say what changed. docs/compare.md describes the figures."""
