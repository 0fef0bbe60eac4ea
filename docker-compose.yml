# A monitored demo shop: `docker compose up --build --detach`. docs/operations.md has the rest.
name: espalier

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-espalier: &espalier
  <<: *confined
  build: {context: ., target: cpu}

x-store: &store
  ESPALIER_REDIS: unix:///feed/redis.sock
  ESPALIER_DATA_DIR: /data

services:
  # Redis has no network, since any user of the host can reach a container's address, even an internal one.
  # Its socket is in the volume `feed`, so only a container that mounts that can connect.
  redis:
    <<: *confined
    image: redis:7.4-alpine
    user: redis
    command: >-
      redis-server --bind 127.0.0.1 --port 6379 --unixsocket /data/redis.sock --unixsocketperm 666 --dir /data
      --appendonly yes --appendfsync always --maxmemory-policy noeviction
    volumes: ["feed:/data"]
    network_mode: none
    healthcheck:
      test: [CMD, redis-cli, -p, "6379", -e, ping]
      interval: 2s
      start_period: 5m
    restart: unless-stopped

  # Makes the shop, its model and the API keys. It keeps what an earlier run made.
  demo:
    <<: *espalier
    command: demo --prepare --folder /demo
    volumes: ["demo:/demo", "cache:/cache"]
    network_mode: none
    healthcheck: {disable: true}

  builder:
    <<: *espalier
    command: builder --metrics-port 9100
    environment: *store
    volumes: ["feed:/feed:ro", "versions:/data", "cache:/cache"]
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      test: [CMD, espalier, probe, --port, "9100", --path, /metrics]
    stop_grace_period: 60s
    restart: unless-stopped

  trainer:
    <<: *espalier
    command: trainer --every 24h --metrics-port 9102
    environment: *store
    volumes: ["feed:/feed:ro", "versions:/data", "cache:/cache"]
    cpu_shares: 102  # A tenth of the worker's, when both want a core.
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      test: [CMD, espalier, probe, --port, "9102", --path, /metrics]
    stop_grace_period: 60s
    restart: unless-stopped

  worker:
    <<: *espalier
    command: serve --model /demo/shop/model --items /demo/shop/items.csv --keys /demo/keys.json
    environment:
      <<: *store
      ESPALIER_HTTP_PORT: "8080"
      ESPALIER_GRPC_PORT: "50051"
      ESPALIER_METRICS_PORT: "9101"  # It needs no key, so it is not published.
    volumes: ["feed:/feed:ro", "versions:/data", "demo:/demo:ro", "cache:/cache"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:50051:50051"]
    depends_on:
      redis: {condition: service_healthy}
      demo: {condition: service_completed_successfully}
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    command: >-
      --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
      --web.listen-address=0.0.0.0:9090
    volumes: ["./deploy/monitoring/prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    env_file: deploy/monitoring/grafana/settings.env
    volumes:
      - ./deploy/monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

  # `docker compose run --rm locust`. It shares the worker's loopback.
  locust:
    <<: *confined
    profiles: [load]
    build: {context: ., target: loadtest}
    environment:
      LOCUST_KEYS: /demo/keys.json
      LOCUST_TARGETS: http://127.0.0.1:8080,127.0.0.1:50051
    volumes: ["demo:/demo:ro"]
    network_mode: service:worker
    depends_on:
      worker: {condition: service_healthy}

volumes: {feed: {}, versions: {}, demo: {}, cache: {}, metrics: {}, grafana: {}}
