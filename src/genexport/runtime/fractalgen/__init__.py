"""Runs a FractalGen bundle: from Python, to image files, and in a server."""
