"""What a run is, and the rules of its life. Pure: no database, network or clock."""
