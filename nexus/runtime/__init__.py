"""What the service, the dispatcher and the controllers all work with: the context, and snapshots of the fleet."""
