"""The backward kernel, with a user's mask and score functions compiled in."""
