"""Step 1: which files are the data, of which split, and what their bytes are."""
