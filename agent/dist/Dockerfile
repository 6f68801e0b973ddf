# From the root of the repository:  docker build --file agent/dist/Dockerfile --tag connshed .
FROM rust:1.100-trixie AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path agent --root /out

# The Kubernetes sidecar requires this image's sh and sleep.
FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/bin/connshed /usr/bin/connshed
ENTRYPOINT ["connshed"]
