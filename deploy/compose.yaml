# The API, a worker for each queue and Redis on one machine. See docs/operations/deployment.md.
name: echosweep

x-settings: &settings
  ECHOSWEEP_REDIS_URL: redis://:${REDIS_PASSWORD:?set it to random letters and digits}@redis:6379/0
  ECHOSWEEP_METRICS_PORT: "9090"

x-restricted: &restricted
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-echosweep: &echosweep
  <<: *restricted
  image: echosweep:0.1.0
  pull_policy: never
  environment: *settings
  volumes: ["store:/data"]
  # Not a volume: compiled kernels must not outlive their image. Triton executes files here.
  tmpfs: ["/tmp:exec,mode=1777"]
  stop_grace_period: 35s
  depends_on:
    redis: {condition: service_healthy}
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as request; request.urlopen("http://localhost:9090/readyz")
    interval: 10s
    timeout: 10s
    start_period: 10m

services:
  api:
    <<: *echosweep
    image: echosweep:0.1.0-api
    build: {context: .., target: api}
    command: [serve]
    environment:
      <<: *settings
      ECHOSWEEP_API_KEYS: ${ECHOSWEEP_API_KEYS:?set it to tenant:secret pairs}
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]

  segment:
    <<: *echosweep
    build:
      context: ..
      target: cpu
      args:
        TORCH_INDEX: ${TORCH_INDEX:-}
    command: [worker, --queue, segment]

  reconstruct:
    <<: *echosweep
    command: [worker, --queue, reconstruct]

  redis:
    <<: *restricted
    image: redis:7.2-alpine
    user: "999:1000"
    # Persistence is off: the API requeues jobs from their records in the store.
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD}
      - --save
      - ""
      - --maxmemory
      - 2gb
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s

volumes:
  store:
