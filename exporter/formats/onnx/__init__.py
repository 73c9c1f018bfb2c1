"""Writes graphs as ONNX files."""
