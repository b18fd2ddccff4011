"""Nexus takes algorithm runs over REST, stores them durably and launches them as Kubernetes Jobs."""

__version__ = "0.2.0"
