"""Attention over one cache of latent and rotary channels, for all keys or for chosen ones."""
