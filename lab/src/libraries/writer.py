"""Writes through redis-py or valkey-glide until it is killed, and prints a line of JSON for each acknowledged write.

Usage: writer.py LIBRARY SETTINGS KEY_PREFIX PAUSE_MS HOST:PORT...
"""

import itertools
import json
import sys
import time
from collections.abc import Callable

Seeds = list[tuple[str, int]]
Write = Callable[[str, str], object]


def redis_py(seeds: Seeds, advised: bool) -> Write:
    from redis.backoff import ConstantBackoff
    from redis.cluster import ClusterNode, RedisCluster
    from redis.retry import Retry

    nodes = [ClusterNode(host, port) for host, port in seeds]
    if not advised:
        return RedisCluster(startup_nodes=nodes).set
    retry = Retry(ConstantBackoff(0.05), 300)
    return RedisCluster(startup_nodes=nodes, retry=retry, socket_timeout=1, socket_connect_timeout=1).set


def valkey_glide(seeds: Seeds, advised: bool) -> Write:
    from glide_sync import GlideClusterClient, GlideClusterClientConfiguration, Logger, LogLevel, NodeAddress

    Logger.set_logger_config(LogLevel.OFF)
    nodes = [NodeAddress(host, port) for host, port in seeds]
    config = GlideClusterClientConfiguration(nodes, request_timeout=2000 if advised else None)
    return GlideClusterClient.create(config).set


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
                time.sleep(pause)
        print(json.dumps({"seconds": time.monotonic() - start, "errors": errors}), flush=True)
        time.sleep(pause)


if __name__ == "__main__":
    main()
