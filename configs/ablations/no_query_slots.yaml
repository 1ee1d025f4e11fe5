# No task adds a query slot.
method_args:
  max_query_slots: 0
