"""The fast graphs of each model, and a writer per format."""
