"""Templates and workgroups, and how they become a Job. This uses no database, network or clock."""
