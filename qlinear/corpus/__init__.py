"""From calibration text, in any kind of file, to windows of tokens."""
