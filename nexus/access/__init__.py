"""The rules for who may do what, and how often. They use no database, network or clock."""
