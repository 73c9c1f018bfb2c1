"""The checks of a WaveNet artifact."""
