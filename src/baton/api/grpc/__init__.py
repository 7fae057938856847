"""SGLang's gRPC service."""
