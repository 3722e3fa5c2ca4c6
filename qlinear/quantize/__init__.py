"""From a float weight to a quantized one."""
