"""What the checks of all models share."""
