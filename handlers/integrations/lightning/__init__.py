"""Protection for an unchanged Lightning script."""
