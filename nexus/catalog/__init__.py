"""The cache of templates and workgroups, fed from a folder or from a cluster."""
