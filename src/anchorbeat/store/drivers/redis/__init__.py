"""The store on Redis: direct, over TLS, on a Unix socket, behind Sentinel or in a cluster."""
