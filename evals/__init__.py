"""Speed runs. Start each from the repository's root, as `python -m evals.NAME`."""
