"""What a model answers. Scores and tuning are written against this package alone."""
