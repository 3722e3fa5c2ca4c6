"""Chooses and replaces the layers of any torch model."""
