"""The whole of FractalGen in plain PyTorch."""
