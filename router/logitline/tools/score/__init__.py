"""Score the rows of a data set. docs/scoring.md describes the files."""
