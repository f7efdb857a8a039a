"""What every shell needs around the core: shared settings and resources, workers, records and captures."""
