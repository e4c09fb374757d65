"""What the data stages share: workers that resume, parts of datasets, sifting and attributes."""
