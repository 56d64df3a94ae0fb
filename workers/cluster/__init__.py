"""Ray: starting or joining it, tasks and actors. The only Ray importer."""
