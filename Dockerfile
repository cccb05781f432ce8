# The agent's image: the static binaries and the public CA certificates, with no shell, run as nobody.

# Name your own copies or bases with --build-arg.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
# It must leave the binaries in target/static/.
ARG BUILD_COMMAND="make static"
WORKDIR /src
COPY . .
RUN eval "$BUILD_COMMAND"

FROM ${BASE_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/target/static/ /usr/local/bin/
COPY LICENSE /
ENV PATH=/usr/local/bin
USER 65534:65534
ENTRYPOINT ["attache"]
CMD ["agent"]
