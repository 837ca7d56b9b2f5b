# UNTESTED: this has never been built or run. See docs/deploy.md.
#   docker build -f deploy/docker/Dockerfile --target agent -t covey-agent .
# Without a lasting name and a volume, each container would be a new device:
#   docker run -d --restart unless-stopped --hostname NAME -e COVEY_TOKEN \
#       -v LOGS:/data:ro -v covey:/var/lib/covey covey-agent

FROM python:3.11-slim-bookworm AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.11-slim-bookworm AS base
# Mosquitto needs its user to have a name.
RUN useradd --system --uid 842 covey && install -d -o covey -m 0750 /var/lib/covey
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir /wheel/*.whl
WORKDIR /var/lib/covey
ENTRYPOINT ["covey"]

FROM base AS agent
USER covey
VOLUME /var/lib/covey
CMD ["agent", "--data", "/data"]

FROM base AS aggregator
RUN apt-get update \
    && apt-get install -y --no-install-recommends mosquitto \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir "$(echo /wheel/*.whl)[server]"
USER covey
VOLUME /var/lib/covey
ENV COVEY_CONSOLE=0.0.0.0:8420
EXPOSE 8883 8420
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8420/readyz')"]
CMD ["serve", "/etc/covey/job.toml", "--listen", "0.0.0.0:8883"]
