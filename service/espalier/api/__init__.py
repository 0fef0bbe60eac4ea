"""HTTP and gRPC, with their keys and their one error table."""
