"""The Triton backend. Only `algorithms` imports Triton when it is loaded."""
