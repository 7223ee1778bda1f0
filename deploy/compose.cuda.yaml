# Both workers on an NVIDIA GPU: docker compose -f compose.yaml -f compose.cuda.yaml up --build
x-gpu: &gpu
  image: echosweep:0.1.0-cuda
  environment:
    ECHOSWEEP_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  segment:
    <<: *gpu
    build: {context: .., target: cuda, args: {TORCH_INDEX: ""}}
  reconstruct: *gpu
