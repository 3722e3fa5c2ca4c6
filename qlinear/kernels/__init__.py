"""From a packed weight to its product: layout, kernel choice, torch ops and the reference."""
