"""The result of a validation, and the forms in which it is shown."""
