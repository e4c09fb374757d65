"""Asks a language model about documents: for labels, and for the odd one out."""
