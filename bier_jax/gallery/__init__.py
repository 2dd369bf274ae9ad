"""Stored vectors, and search among them."""
