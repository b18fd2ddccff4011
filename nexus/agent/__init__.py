"""`nexus agent` runs on each node, and does the part of Koordinator's work that pinned and Mid runs need."""
