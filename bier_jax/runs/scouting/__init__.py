"""Trials on samples and folds, which settle what a config with an `effort` leaves open."""
