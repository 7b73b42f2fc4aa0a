"""Captures the kernel launches of any program, so that they can be replayed and traced."""
