"""Continual-learning methods. Each follows `interface.ContinualMethod`, and `open_task.OpenTask` runs a task of any."""
