"""The graphs of PixelLoss."""
