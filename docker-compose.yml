# docker compose up --build --scale actor=3
# With a GPU, add: -f docker-compose.yml -f deploy/compose.gpu.yml
name: callboard

x-node: &node
  image: callboard:0.1.0
  pull_policy: never
  init: true
  networks: [cluster]
  shm_size: 2gb
  cap_drop: [ALL]
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN_PATH: /secrets/ray/token
    STORE_BYTES: "1500000000" # Ray's object store, which must fit into shm_size.
  depends_on:
    secrets: { condition: service_completed_successfully }

services:
  secrets:
    image: callboard:0.1.0
    build: { context: ., dockerfile: deploy/Dockerfile }
    command: [sh, /deploy/secrets.sh, /secrets/ray/token, /secrets/grafana/password]
    network_mode: none
    volumes: [ray-token:/secrets/ray, grafana-password:/secrets/grafana]

  head:
    <<: *node
    command: [sh, /deploy/head.sh, ppo, --config, job.toml, --out, "/runs/${RUN:-pendulum}"]
    working_dir: /job
    volumes: [./deploy/job:/job:ro, runs:/runs, ray-token:/secrets/ray:ro]
    restart: on-failure:5
    stop_grace_period: 30s

  actor:
    <<: *node
    command: [sh, /deploy/actor.sh, "head:6379", "${ACTOR_CPUS:-1}"]
    volumes: [ray-token:/secrets/ray:ro]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    networks: [cluster, outside]
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./deploy/prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    networks: [outside]
    ports: ["127.0.0.1:3000:3000"]
    group_add: ["1000"] # The group that may read the password.
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/callboard.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro
      - grafana-password:/secrets/grafana:ro
      - grafana:/var/lib/grafana
    depends_on:
      secrets: { condition: service_completed_successfully }
    restart: unless-stopped

networks:
  cluster: { internal: true } # No route out.
  outside: {}

volumes: { runs: {}, ray-token: {}, grafana-password: {}, prometheus: {}, grafana: {} }
