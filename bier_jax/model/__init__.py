"""A backbone and a head: its file, and the runner from images to vectors."""
