"""The checks of a PixelLoss artifact."""
