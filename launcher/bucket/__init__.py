"""A run directory in a bucket, through obstore. Its threads do not survive a fork, so workers never import it."""
