"""One reader per layout of files."""
