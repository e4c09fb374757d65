"""Token caches by domain and quality."""
