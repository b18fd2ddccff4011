"""Who may do what, and how often. Pure: no database, network or clock."""
