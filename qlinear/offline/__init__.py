"""`quantize` and `pack`: from one checkpoint to another, without holding either."""
