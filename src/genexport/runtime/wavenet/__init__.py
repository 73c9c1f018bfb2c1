"""Runs a WaveNet bundle: from Python, on files, and in a server."""
