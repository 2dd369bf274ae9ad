"""Plots and the HTML page, from a run folder."""
