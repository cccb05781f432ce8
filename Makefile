# consulrs links OpenSSL. Where the system has it, skip the slow build of the vendored copy.
ifeq ($(shell pkg-config --exists openssl 2>/dev/null && echo found),found)
export OPENSSL_NO_VENDOR ?= 1
endif

# End-to-end tests mostly wait on servers, so more of them run at once than there are cores.
TEST_THREADS ?= 10

# Redis syncs nodes.conf for every slot that moves, so tests keep their files in memory where 2 GB of it are free.
# Some run programs from there.
TEST_TMPDIR ?= $(shell grep -s ' /dev/shm ' /proc/mounts | grep -qv noexec && df -Pk /dev/shm | awk 'NR == 2 && $$4 > 2000000 { print $$6 }')

# Tests at optimisation level $(1). Below 2 the simulator takes three times as long, and unoptimised agents starve
# the servers beside them.
OPTIMISED = --locked --workspace --config profile.dev.package.attache.debug-assertions=false \
	--config profile.dev.package.attache.opt-level=$(1)
TEST = cargo test $(OPTIMISED)
BUILD = cargo build $(OPTIMISED)

.PHONY: test test-hosts clients lint servers bench bench-quick

## Every check that needs no Docker. ONLY=shrink runs just the tests with that in their names.
test: servers lint
	$(if $(TEST_TMPDIR),TMPDIR=$(TEST_TMPDIR)) $(call TEST,2) -- --test-threads $(TEST_THREADS) --skip sim::tests $(ONLY)
	$(if $(ONLY),,SEEDS=100 $(call TEST,2) --lib -- sim::tests)

HOST_TOOLS = consul nomad redis-7.2 ps nft ip vde_switch wirefilter
NEEDS_DOCKER = docker version >/dev/null || { echo "make $@ needs a Docker engine on this machine." >&2; exit 1; }

# What CI runs of the tests on hosts: the Docker driver, a drain, and a stop of the whole job.
SHORT_SET = docker::up_ maintenance::a_drain maintenance::with_volumes_and_one_port

## The job on several machines, which are containers, and with the Docker driver. SHORT=1 or ONLY=drain runs a few.
test-hosts:
	@$(NEEDS_DOCKER)
	@scripts/servers install $(HOST_TOOLS) $(if $(SHORT),,clients)
	$(if $(TEST_TMPDIR),TMPDIR=$(TEST_TMPDIR)) $(call TEST,2) --test hosts -- --test-threads 1 $(if $(SHORT),$(SHORT_SET),$(ONLY))

## Measures real client libraries through each kind of change, RUNS times, and prints the table of docs/clients.md.
clients:
	@$(NEEDS_DOCKER)
	@scripts/servers install $(HOST_TOOLS) clients
	$(call BUILD,2) --bin attache --bin clients
	@$(if $(TEST_TMPDIR),TMPDIR=$(TEST_TMPDIR)) exec "$${CARGO_TARGET_DIR:-target}/debug/clients" \
		"$${CARGO_TARGET_DIR:-target}/debug/attache" --runs $(RUNS)

## Formatting, lints and types.
lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --test hosts -- -D warnings
	cargo check --locked --workspace --all-targets

## Installs each server and tool that PATH does not offer in a suitable version.
servers:
	@scripts/servers install

.PHONY: demo static static-check install-check

## Makes, grows, shrinks, crashes, stops and restores a cluster on a local Nomad. KEEP=1 leaves it up until Ctrl-C.
demo:
	@scripts/servers install consul nomad redis-7.2
	cargo build --locked --workspace --bin attache --bin demo
	@exec "$${CARGO_TARGET_DIR:-target}/debug/demo" "$${CARGO_TARGET_DIR:-target}/debug/attache" $(if $(filter 1,$(KEEP)),--keep)

## Statically linked Linux binaries, in target/static/.
static:
	scripts/static

## Forms a cluster with those binaries.
static-check: static
	@scripts/servers install consul redis-7.2
	cargo build --locked --workspace --bin smoke
	"$${CARGO_TARGET_DIR:-target}/debug/smoke" target/static

## Installs from the packaged crate and from git, and forms a cluster with each. INSTALL_FLAGS=--debug is quicker.
install-check:
	@scripts/servers install consul redis-7.2
	scripts/install-check $(INSTALL_FLAGS)

.PHONY: example

## Runs the secure set-up of example/ on a local Nomad, until Ctrl-C.
example:
	@scripts/servers install consul nomad redis-7.2
	cargo build --locked --workspace --bin attache --bin example
	@exec "$${CARGO_TARGET_DIR:-target}/debug/example" "$${CARGO_TARGET_DIR:-target}/debug/attache"

## Runs attache beside its peers, RUNS times each, and reports on all runs so far in target/bench/. CASES="3to4/1m/redis-8 outage"
## picks some cases, and BENCH_FLAGS=--list shows their names. Those of a silent host need Docker.
RUNS ?= 3
bench:
	@scripts/servers install $(HOST_TOOLS) redis-6.2 redis-8 valkey-9
	cargo build --locked --release --workspace --bin attache --bin bench
	@target="$${CARGO_TARGET_DIR:-target}"; $(if $(TEST_TMPDIR),TMPDIR=$(TEST_TMPDIR)) exec "$$target/release/bench" "$$target/release/attache" \
		--out "$$target/bench" --runs $(RUNS) $(BENCH_FLAGS) $(CASES)

## One run of the headline cases, in a few minutes.
bench-quick:
	@$(MAKE) bench RUNS=1 CASES="3to4/1m/idle/redis-8 form outage rest"

.PHONY: soak chaos

## Simulates 5,000 seeds. SEEDS=500 runs fewer, and SEEDS=17..18 just one; a seed that fails prints its trace.
soak:
	SEEDS=$(or $(SEEDS),5000) $(call TEST,2) --lib -- --nocapture sim::tests::every_seed

## Deals 200 faults to real servers, and then 20 partitions to hosts in Docker. CHAOS_FLAGS="--seed 7 --faults 50
## --partitions 0 --server valkey-9" changes that.
chaos: servers
	@scripts/servers install $(HOST_TOOLS)
	$(call BUILD,2) --bin attache --bin chaos
	$(if $(TEST_TMPDIR),TMPDIR=$(TEST_TMPDIR)) "$${CARGO_TARGET_DIR:-target}/debug/chaos" "$${CARGO_TARGET_DIR:-target}/debug/attache" $(CHAOS_FLAGS)

.PHONY: upgrade-check

## Rolls a cluster under writes from the last release to this build and back. UPGRADE_FLAGS="--server valkey-9" changes the server.
upgrade-check: servers
	$(if $(TEST_TMPDIR),TMPDIR=$(TEST_TMPDIR)) scripts/upgrade-check $(UPGRADE_FLAGS)
