# consulrs links OpenSSL. Where the system has it, skip the slow build of the vendored copy.
ifeq ($(shell pkg-config --exists openssl 2>/dev/null && echo found),found)
export OPENSSL_NO_VENDOR ?= 1
endif

# End-to-end tests mostly wait on servers, so more of them run at once than there are cores.
TEST_THREADS ?= 8
NOMAD_THREADS ?= 3

# Redis syncs nodes.conf for every slot that moves, so tests keep their files in memory where 2 GB of it are free.
# Some run programs from there.
TEST_TMPDIR ?= $(shell grep -s ' /dev/shm ' /proc/mounts | grep -qv noexec && df -Pk /dev/shm | awk 'NR == 2 && $$4 > 2000000 { print $$6 }')
IN_MEMORY = $(if $(TEST_TMPDIR),TMPDIR=$(TEST_TMPDIR))

# Tests at optimisation level $(1). Below 2 the simulator takes three times as long, and unoptimised agents starve
# the servers beside them.
OPTIMISED = --locked --workspace --config 'build.rustc-workspace-wrapper="scripts/rustc-for-tests"' \
	--config profile.dev.package.attache.debug-assertions=false \
	--config profile.dev.package.attache.opt-level=$(1)
TEST = cargo test $(OPTIMISED)
BUILD = cargo build $(OPTIMISED)

# Fails unless each of the names $(2) is part of the name of a test that cargo's flags $(1) select.
EACH_MATCHES = tests=$$($(call TEST,2) $(1) -- --list) || exit; for name in $(2); do case $$tests in *$$name*) ;; \
	*) echo "The Makefile lists $$name, which matches no test." >&2; exit 1 ;; esac; done

.PHONY: check test test-nomad test-long test-rest test-simulator test-hosts clients lint servers bench bench-quick

# One quick end-to-end test for each feature.
QUICK_TESTS = \
	backup::round_trip::redis_8_comes_back \
	cli::changing::failover_takes_an_index \
	consul::leaders::a_dead_leaders_session_is_ended \
	consul::outages::a_consul_that_lost_the_spec \
	deploy::dropin::control_forms_grows_and_shrinks \
	deploy::operator_mistakes::a_restart_of_the_job \
	deploy::opentofu::bad_variables_are_refused \
	deploy::steering::the_status_says_why_nomad_places_no_more \
	diagnose::bad_input::no_cluster_forms_until \
	disks::limits::a_full_cache_rolls \
	handover::planned_stops::a_primary_hands_over_before_its_agent_exits \
	http::page::a_followers_page_shows \
	http::routes::each_check_passes_only \
	live::settings::a_refused_change \
	membership::form::agents_that_start_in_the_same_instant \
	membership::grow::a_new_shard_gets_its_replica_first \
	membership::shrink::a_cluster_shrinks_to_one_node \
	moves::methods::redis_8_moves_slots_atomically \
	moves::repair::slots_left_open_in_every_combination \
	promotion::crashes::a_killed_primary_is_succeeded_while_consul_is_down \
	replicas::placement::copies_of_a_shard_go_on_different_hosts \
	replicas::replacement::two_primaries_replaced \
	safety::lost_shards::a_lost_shard_is_recreated_if \
	safety::only_copy::a_replica_keeps_its_keys_beside \
	security::tls_and_acls::each_policy_allows \
	versions::upgrades::during_an_upgrade

## The check to run while you work: lints, unit tests, planner cases, scripts, eight seeds and QUICK_TESTS.
check: servers lint
	$(call TEST,2) --no-run
	@$(call EACH_MATCHES,--lib,sim::scripts sim::tests::every_seed)
	@$(call EACH_MATCHES,--test e2e,$(QUICK_TESTS))
	$(IN_MEMORY) $(call TEST,2) --lib --test layers -- --skip sim::
	SEEDS=8 $(call TEST,2) --lib -- sim::scripts sim::tests::every_seed
	$(IN_MEMORY) $(call TEST,2) --test e2e -- --test-threads $(TEST_THREADS) $(QUICK_TESTS)

# Tests start in the order of their names. In one queue, those on Nomad would all run at once and starve each other,
# and some that take minutes would start last. So each kind has a queue of its own.
NOMAD_TESTS = deploy::
LONG_TESTS = large_clusters:: an_atomic_migration_that_hangs a_planned_episode

## Every check that needs no Docker. ONLY=shrink runs just the tests with that in their names.
test: servers lint
ifdef ONLY
	$(IN_MEMORY) $(call TEST,2) -- --test-threads $(TEST_THREADS) --skip sim::tests $(ONLY)
else
	$(call TEST,2) --no-run
	@$(call EACH_MATCHES,--test e2e,$(NOMAD_TESTS) $(LONG_TESTS))
	@$(MAKE) --no-print-directory --jobs 4 --keep-going test-nomad test-long test-rest test-simulator
endif

# The parts of `test`, which run side by side. The simulator has its own clock, so it can do with the time that
# the servers leave. Its scripts are short, and run with the rest. MAKEFLAGS would point cargo at a job server that it
# cannot reach.
test-nomad:
	MAKEFLAGS= $(IN_MEMORY) $(call TEST,2) --tests -- --test-threads $(NOMAD_THREADS) --skip sim::tests $(NOMAD_TESTS)
test-long:
	MAKEFLAGS= $(IN_MEMORY) $(call TEST,2) --tests -- --test-threads 2 --skip sim::tests $(LONG_TESTS)
test-rest:
	MAKEFLAGS= $(IN_MEMORY) $(call TEST,2) -- --test-threads $(TEST_THREADS) \
		$(addprefix --skip ,sim::tests $(NOMAD_TESTS) $(LONG_TESTS))
test-simulator:
	MAKEFLAGS= SEEDS=100 nice -n 19 $(call TEST,2) --lib -- sim::tests

HOST_TOOLS = consul nomad redis-7.2 ps nft ip vde_switch wirefilter
NEEDS_DOCKER = docker version >/dev/null || { echo "make $@ needs a Docker engine on this machine." >&2; exit 1; }

# What CI runs of the tests on hosts: the Docker driver, a drain, and a stop of the whole job.
SHORT_SET = docker::up_ maintenance::a_drain maintenance::with_volumes_and_one_port

## The job on several machines, which are containers, and with the Docker driver. SHORT=1 or ONLY=drain runs a few.
test-hosts:
	@$(NEEDS_DOCKER)
	@scripts/servers install $(HOST_TOOLS) $(if $(SHORT),,clients)
	$(IN_MEMORY) $(call TEST,2) --test hosts -- --test-threads 1 $(if $(SHORT),$(SHORT_SET),$(ONLY))

## Measures real client libraries through each kind of change, RUNS times, and prints the table of docs/clients.md.
## SERVER=redis-8 moves slots atomically, and EVENTS=grow,shrink leaves out the rest.
SERVER ?= redis-7.2
clients:
	@$(NEEDS_DOCKER)
	@scripts/servers install $(HOST_TOOLS) $(SERVER) clients
	$(call BUILD,2) --bin attache --bin clients
	@target="$${CARGO_TARGET_DIR:-target}"; $(IN_MEMORY) exec "$$target/debug/clients" "$$target/debug/attache" \
		--runs $(RUNS) --server $(SERVER) $(if $(EVENTS),--events $(EVENTS))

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
	@target="$${CARGO_TARGET_DIR:-target}"; $(IN_MEMORY) exec "$$target/release/bench" "$$target/release/attache" \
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
	$(IN_MEMORY) "$${CARGO_TARGET_DIR:-target}/debug/chaos" "$${CARGO_TARGET_DIR:-target}/debug/attache" $(CHAOS_FLAGS)

.PHONY: upgrade-check

## Rolls a cluster under writes from the last release to this build and back. UPGRADE_FLAGS="--server valkey-9" changes the server.
upgrade-check: servers
	$(IN_MEMORY) scripts/upgrade-check $(UPGRADE_FLAGS)
