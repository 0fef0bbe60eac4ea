"""Two workers, a builder and a replicated Redis under checked traffic, through seeded faults, on loopback.

It exits with 1 after a lost change, a wrong page, an error that the API does not promise, or a service that
does not recover.
"""
