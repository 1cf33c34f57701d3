"""Training: `run.py` sets a run up, `trainer.py` drives it, and `step.py` is the compiled step."""
