"""Compiles graphs to machine code with LLVM. docs/architecture.md lists the stages."""
