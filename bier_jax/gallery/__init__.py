"""Stored vectors: update, search and identify."""
