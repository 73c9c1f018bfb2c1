"""Runs the machine code that the native format compiles."""
