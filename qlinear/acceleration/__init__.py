"""`qlinear.accelerate`: merged projections, fused glue, and a CUDA graph for the decode step."""
