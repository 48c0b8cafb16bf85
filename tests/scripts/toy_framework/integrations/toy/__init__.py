"""Protection for the made-up framework."""
