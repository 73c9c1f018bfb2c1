"""Runs a PixelLoss bundle: from Python, on files, and in a server."""
