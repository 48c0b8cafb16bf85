"""How the template learns the modules that the workers import."""
