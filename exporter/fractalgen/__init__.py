"""The graphs of FractalGen."""
