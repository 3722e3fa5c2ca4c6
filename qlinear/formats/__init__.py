"""Checkpoint formats: between files and plain quantized weights. Nothing here knows of transformers."""
