"""Keeps eval items and validation documents out of training data."""
