"""Quality scores: classifiers trained from labels, and the stage that applies a scorer to documents."""
