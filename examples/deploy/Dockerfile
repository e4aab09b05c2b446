# From the top of the repository:
#   docker build -f examples/deploy/Dockerfile -t amqplug .
#   docker run --rm -p 5673:5673 amqplug amqp://rabbit
FROM rust:1-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/amqplug /usr/local/bin/amqplug
COPY LICENSE-APACHE LICENSE-MIT /usr/share/doc/amqplug/
USER 65532:65532
ENV LISTEN_ADDRESS=0.0.0.0 XDG_CACHE_HOME=/tmp/cache
EXPOSE 5673 15673
ENTRYPOINT ["amqplug"]
