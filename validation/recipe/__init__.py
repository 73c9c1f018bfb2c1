"""The checks of a recipe's artifact."""
