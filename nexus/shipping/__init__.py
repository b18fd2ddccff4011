"""Packs a folder of code, for the client and for templates that ship their own."""
