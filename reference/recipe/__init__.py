"""A user's own model, described by a recipe."""
