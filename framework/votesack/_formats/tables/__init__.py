"""Text files, workbooks and frames, each opened as the same kind of table."""
