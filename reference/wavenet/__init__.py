"""The WaveNet vocoder in plain PyTorch."""
