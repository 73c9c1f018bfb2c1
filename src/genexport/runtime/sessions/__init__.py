"""One kind of session per format."""
