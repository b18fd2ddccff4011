"""Templates and workgroups, and how they become a Job. Pure: no database, network or clock."""
