# From the repository's root: docker build -f examples/watch/Dockerfile -t canary:0.1.0 .
# To be scraped from outside the container, the config needs listen = "0.0.0.0:9477".
FROM python:3.11-slim
COPY pyproject.toml README.md LICENSE /src/
COPY probes /src/probes
COPY canary /src/canary
RUN pip install --no-cache-dir /src && install -d -o 10001 /data
USER 10001
WORKDIR /data
ENTRYPOINT ["canary"]
CMD ["watch", "/etc/canary/watch.toml"]
