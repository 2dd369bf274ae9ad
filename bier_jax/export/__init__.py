"""A model as ONNX or StableHLO."""
