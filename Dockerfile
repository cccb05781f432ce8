# The agent's image: the static binaries and the public CA certificates, with no shell, run as nobody.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN make static

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/static/ /usr/local/bin/
COPY LICENSE /
ENV PATH=/usr/local/bin
USER 65534:65534
ENTRYPOINT ["attache"]
CMD ["agent"]
