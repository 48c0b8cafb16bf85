"""One slot for each kind of object that `protect` takes."""
