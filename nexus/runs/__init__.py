"""What a run is, and the rules of its life. They use no database, network or clock."""
