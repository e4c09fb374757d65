"""Runs datatrove's blocks and heuristics, attaches attributes to documents, and selects by them."""
