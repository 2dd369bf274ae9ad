"""Faults in the data: near-duplicates, wrong labels and confused classes."""
