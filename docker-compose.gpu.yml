# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --detach
services:
  worker:
    build:
      target: cuda
      args: [TORCH_INDEX]  # Set it for a driver older than CUDA 13, as the Dockerfile says.
    environment:
      ESPALIER_DEVICE: cuda  # Not auto: a missing GPU should be an error.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
