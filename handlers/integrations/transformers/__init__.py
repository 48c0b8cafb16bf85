"""Protection for an unchanged script that trains with the `Trainer` of transformers."""
