"""Offers the placement engine as a service to pipego's clients and to kube-scheduler."""
