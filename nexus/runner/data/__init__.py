"""A run's files and results, on their way between the function and the server."""
