"""Each use case once. Commands, routes and the Python API only parse, call these and print."""
