"""The checks of a FractalGen artifact."""
