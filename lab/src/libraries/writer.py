"""Writes through redis-py or valkey-glide until it is killed, and prints a line of JSON for each acknowledged write.

Usage: writer.py LIBRARY SETTINGS KEY_PREFIX PAUSE_MS HOST:PORT...
It logs in with REDIS_USER and REDIS_PASSWORD.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable

Seeds = list[tuple[str, int]]
Write = Callable[[str, str], object]

USER = os.environ["REDIS_USER"]
PASSWORD = os.environ["REDIS_PASSWORD"]


def redis_py(seeds: Seeds, advised: bool) -> Write:
    from redis.cluster import ClusterNode, RedisCluster

    class FollowsAsk(RedisCluster):
        """Follows an ASK to a node that is not in the slot map yet."""

        def get_node(
            self, host: str | None = None, port: int | None = None, node_name: str | None = None
        ) -> ClusterNode | None:
            known = super().get_node(host, port, node_name)
            return known or (ClusterNode(host, port) if host and port else None)

    client = FollowsAsk if advised else RedisCluster
    return client(startup_nodes=[ClusterNode(host, port) for host, port in seeds], username=USER, password=PASSWORD).set


def valkey_glide(seeds: Seeds, advised: bool) -> Write:
    import glide_sync as glide

    glide.Logger.set_logger_config(glide.LogLevel.OFF)
    nodes = [glide.NodeAddress(host, port) for host, port in seeds]
    login = glide.ServerCredentials(PASSWORD, USER)
    config = glide.GlideClusterClientConfiguration(nodes, credentials=login, request_timeout=5000 if advised else None)
    return glide.GlideClusterClient.create(config).set


def main() -> None:
    library, settings, prefix, pause_ms, *addresses = sys.argv[1:]
    seeds = [(host, int(port)) for host, _, port in (address.rpartition(":") for address in addresses)]
    write = {"redis-py": redis_py, "valkey-glide": valkey_glide}[library](seeds, settings == "advised")
    pause = int(pause_ms) / 1000
    for number in itertools.count():
        start = time.monotonic()
        errors: list[str] = []
        while True:
            try:
                write(f"{prefix}{number}", str(number))
                break
            except Exception as error:  # Whatever reaches the application is what is being counted.
                errors.append(type(error).__name__)
                print(f"{time.time():.3f} {error!r}", file=sys.stderr, flush=True)
                time.sleep(pause)
        print(json.dumps({"seconds": time.monotonic() - start, "errors": errors}), flush=True)
        time.sleep(pause)


if __name__ == "__main__":
    main()
