"""How a request reaches a daemon: routes, keys, connections and failover."""
