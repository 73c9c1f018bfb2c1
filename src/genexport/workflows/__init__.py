"""The jobs behind the commands. They join eager models, graphs, checks and bundles."""
