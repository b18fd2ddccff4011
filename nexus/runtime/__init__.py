"""What the service, the dispatcher and the controllers share: their context, and snapshots of the fleet."""
