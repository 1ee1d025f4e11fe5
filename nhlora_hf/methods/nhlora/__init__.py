"""NH-LoRA's learning. `task.py` has the order of a task, and each other file one of its steps."""
