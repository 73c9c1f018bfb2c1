"""Checks artifacts against the eager model, measures them, and reports."""
