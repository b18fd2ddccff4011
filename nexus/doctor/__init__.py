"""The checks of `nexus doctor`. They work whether or not Nexus is running, and leave nothing behind."""
