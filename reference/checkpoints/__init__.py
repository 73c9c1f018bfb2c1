"""Reads checkpoint files, finds the weights in them, and reads their configs."""
