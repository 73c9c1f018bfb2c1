"""The WaveNet driver."""
