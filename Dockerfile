FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --profile dist --locked

FROM debian:bookworm-slim
# Sandboxed tools see this image's programs. Add here what yours need.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl python3 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/dist/toolbus /usr/local/bin/toolbus
COPY tools/examples /usr/local/share/toolbus/examples
RUN install -d -o 1000 -g 1000 /var/cache/toolbus
ENV TOOLBUS_CACHE_DIR=/var/cache/toolbus
USER 1000:1000
ENTRYPOINT ["toolbus"]
