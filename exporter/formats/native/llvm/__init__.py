"""Turns programs into LLVM's intermediate code, and that into an object file."""
