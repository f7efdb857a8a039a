"""All policy: admission, holding, limits, deadlines, shadowing, reports and the memory budget.

Nothing here does I/O, waits or reads a clock of its own. A shell uses `Admission` and `Reply`.
"""
