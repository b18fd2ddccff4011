"""The hosts that call the pipeline's stages. Imported as `nexus.workers`."""
