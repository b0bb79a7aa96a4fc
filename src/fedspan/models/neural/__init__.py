"""Any torch module, trained over many sites. Reading a run's result needs no torch."""
