"""The bundle format: a folder with a manifest and the files that it describes."""
