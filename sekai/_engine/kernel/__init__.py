"""Turns a pure torch function into machine code for the CPU. docs/architecture.md follows one through."""
