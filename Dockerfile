FROM rust:1.100-trixie AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin toolgate && strip target/release/toolgate && mkdir /state

FROM debian:trixie-slim
# The roots that an issuer's keys are fetched with.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build --chown=65532:65532 /state /var/lib/toolgate
COPY --from=build /src/target/release/toolgate /usr/local/bin/
USER 65532:65532
ENV TOOLGATE_CONFIG=/etc/toolgate/toolgate.yaml TOOLGATE_STATE_DIR=/var/lib/toolgate
# Removed agents, revocations and the owners of sessions must outlive the container.
VOLUME /var/lib/toolgate
ENTRYPOINT ["toolgate"]
CMD ["serve"]
