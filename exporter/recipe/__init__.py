"""The graph of a recipe, and the checks that tracing it loses nothing."""
