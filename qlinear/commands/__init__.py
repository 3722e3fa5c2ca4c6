"""The subcommands of `qlinear`. Each has `add_arguments` and `run`, and imports transformers only once it runs."""
