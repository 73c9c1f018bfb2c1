"""Opens bundles and runs them. Needs NumPy, and each engine only when it is used."""
