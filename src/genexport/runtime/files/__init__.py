"""Finds and reads input files, and writes outputs without losing a file of the user's."""
