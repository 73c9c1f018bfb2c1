"""The graphs of WaveNet."""
