"""Step 2: from files of any format to the plain text of each split."""
