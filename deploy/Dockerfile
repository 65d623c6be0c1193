# docker build -f deploy/Dockerfile -t callboard:0.1.0 .
# docker build -f deploy/Dockerfile -t callboard:0.1.0-cuda --build-arg TORCH=cuda .
FROM python:3.14.8-slim-bookworm

# g++ compiles the update, swig builds Box2D, and KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ swig wget && rm -rf /var/lib/apt/lists/*

# The default build of torch brings CUDA with it.
ARG TORCH=cpu
COPY constraints.txt /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt torch \
    $([ "$TORCH" = cuda ] || echo --index-url https://download.pytorch.org/whl/cpu)

ARG EXTRAS=cluster,box2d,mujoco,atari,datasets
COPY . /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRAS]" \
    && mv /source/deploy /deploy && mv /deploy/job /job && rm -rf /source

# With a cluster config in its home, Ray does not ask the cloud metadata addresses where it is.
RUN useradd --create-home --uid 1000 callboard \
    && echo '{}' > /home/callboard/ray_bootstrap_config.yaml \
    && install -d -o callboard -g callboard /runs /secrets/ray /secrets/grafana

# A Ray head sends one report even when it is told not to, so that goes to a closed port.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/callboard
CMD ["callboard", "--help"]
