FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv==0.13.15
WORKDIR /source
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY migrations migrations
COPY schemas schemas
COPY services services
RUN UV_PROJECT_ENVIRONMENT=/opt/stepwatch uv sync --locked --no-editable --extra lake

FROM python:3.12-slim
COPY --from=build /opt/stepwatch /opt/stepwatch
RUN useradd --uid 10001 --create-home --home-dir /var/lib/stepwatch stepwatch
USER 10001
WORKDIR /var/lib/stepwatch
ENV PATH=/opt/stepwatch/bin:$PATH \
    STEPWATCH_DATA=/var/lib/stepwatch \
    STEPWATCH_HTTP=0.0.0.0:6063
EXPOSE 6063 6064
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:6063/readyz')"]
ENTRYPOINT ["stepwatch"]
CMD ["serve"]
