"""Runs a recipe's bundle: from Python, on files, and in a server."""
