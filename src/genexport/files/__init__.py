"""Each model's inputs and outputs as files on disk."""
