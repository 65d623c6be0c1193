# The head, where the learner runs, gets a CUDA build of torch and one GPU.
services:
  head:
    image: callboard:0.1.0-cuda
    pull_policy: build
    build: { context: ., dockerfile: deploy/Dockerfile, args: { TORCH: cuda } }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
