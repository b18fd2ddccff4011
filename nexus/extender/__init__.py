"""The placement engine as a service to others: pipego's clients, and kube-scheduler."""
