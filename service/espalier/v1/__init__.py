"""The gRPC stubs, generated from proto/ by proto/generate.sh."""
