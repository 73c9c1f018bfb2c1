"""Runs a timm classifier's bundle: from Python and on image files."""
