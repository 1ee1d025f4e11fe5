"""How a task is learnt. `steps.py` has the order, and `boundaries.py` runs it for any trainer."""
