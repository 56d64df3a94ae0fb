"""Ray start-up and the actors. The only Ray importer."""
