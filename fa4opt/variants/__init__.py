"""A user's mask and score functions, as small programs that give device code and the truth."""
