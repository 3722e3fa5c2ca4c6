"""`qlinear.accelerate`: records a model's own forward pass, fuses the record, and replays it as a CUDA graph."""
