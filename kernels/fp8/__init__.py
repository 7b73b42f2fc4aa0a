"""Attention over e4m3 keys and values on sm_90a. `spec.py` is the entry point."""
