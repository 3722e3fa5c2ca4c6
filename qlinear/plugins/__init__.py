"""What qlinear adds to transformers, PEFT and lm-eval once a program imports them."""
