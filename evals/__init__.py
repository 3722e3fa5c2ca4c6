"""The demo, and the speed and accuracy runs. Start each from the repository's root, as `python -m evals.NAME`."""
