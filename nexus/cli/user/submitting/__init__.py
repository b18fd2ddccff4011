"""`nexus submit` and `nexus run`, and how they read parameters, flags and files of rows."""
