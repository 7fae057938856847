# Baton on CPUs. See docs/hosts.md.

FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
# Extras with commas between, such as "ray,torch".
ARG EXTRAS=ray
WORKDIR /source
COPY . .
RUN python -m venv /opt/baton \
    && /opt/baton/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim-bookworm
RUN useradd --create-home --uid 1000 baton && install --directory --owner baton /models
COPY --from=build /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH HF_HOME=/models RAY_USAGE_STATS_ENABLED=0
USER 1000
WORKDIR /home/baton
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["--help"]
