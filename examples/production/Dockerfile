# From the project's root: docker build -f examples/production/Dockerfile -t guardmw .
FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY guardmw guardmw
RUN python -m venv /opt/guardmw && /opt/guardmw/bin/pip install --no-cache-dir '.[server,metrics,schema]'

FROM python:3.13-slim
COPY --from=build /opt/guardmw /opt/guardmw
ENV PATH=/opt/guardmw/bin:$PATH
USER 10001:10001
EXPOSE 8400
HEALTHCHECK --interval=15s --timeout=5s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8400); c.request('GET', '/guardmw/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["guardmw", "serve", "--host", "0.0.0.0"]
# Docker kills a container 10 s after SIGTERM, unless told otherwise.
CMD ["--drain-timeout", "8s"]
