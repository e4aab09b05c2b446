"""Real frameworks through real faults, directly and through the proxy. trial.py says what is played and counted."""
