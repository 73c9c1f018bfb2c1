"""For each format whose files can be read: finds what a pure graph must not hold."""
