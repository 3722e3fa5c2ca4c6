"""The quantized layer as a torch module, and what it needs among float ones."""
