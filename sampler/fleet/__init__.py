"""Several replicas behind one address. Only `worker`, which runs in each replica, needs torch."""
