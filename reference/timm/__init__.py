"""Image classifiers from timm, as a built-in recipe."""
