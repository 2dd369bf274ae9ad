"""Layers in the form that each platform runs fastest."""
