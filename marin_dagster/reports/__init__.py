"""Reports: pages and charts made from artifacts."""
