"""FedRep with a shared mean and shrunk heads, the form that works on real tables."""
