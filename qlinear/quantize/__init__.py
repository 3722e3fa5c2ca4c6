"""From float weights and models to quantized ones."""
