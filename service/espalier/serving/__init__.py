"""The core that both transports share: admission, batching, histories and metrics."""
