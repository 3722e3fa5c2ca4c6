"""Checkpoint folders: opening them, reading their layers, and writing them whole."""
