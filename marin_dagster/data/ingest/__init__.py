"""Reads outside files into documents."""
