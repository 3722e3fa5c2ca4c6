"""`qlinear bench`: the speed and error of quantized layers on this GPU, beside bf16."""
