"""Loading and saving transformers models. Only this package, and the commands, import transformers."""
