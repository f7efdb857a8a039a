from guardmw.core.limits.budget import Account, MemoryBudget


def test_a_reply_that_learns_late_of_its_eviction_evicts_no_other():
    """In another thread, a reply may count its memory once more before it is interrupted."""
    budget, evicted = MemoryBudget(100, lambda change: None), []
    first = Account(budget, lambda violation: evicted.append("first"))
    second = Account(budget, lambda violation: evicted.append("second"))
    first.charge(60)
    second.charge(50)
    second.charge(90)
    first.charge(60)
    assert (evicted, budget.total) == (["first"], 90)
