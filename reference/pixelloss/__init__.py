"""FractalGen's pixel head in plain PyTorch."""
