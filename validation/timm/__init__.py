"""The checks of a timm classifier's artifact."""
