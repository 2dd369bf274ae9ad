"""Linen modules and the import of published weights."""
