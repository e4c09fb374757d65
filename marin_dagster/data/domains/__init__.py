"""Domains: embeddings, and spherical k-means with a bound on imbalance."""
