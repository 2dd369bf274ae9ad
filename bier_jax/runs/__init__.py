"""The pipeline, comparisons, and the run folder."""
