"""Score the rows of a JSON Lines file. docs/scoring.md describes the files."""
