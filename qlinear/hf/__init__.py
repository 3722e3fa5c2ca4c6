"""Loading and saving transformers models. `import qlinear` does not import transformers."""
