# consulrs links OpenSSL. Where the system has it, skip the slow build of the vendored copy.
ifeq ($(shell pkg-config --exists openssl 2>/dev/null && echo found),found)
export OPENSSL_NO_VENDOR ?= 1
endif

# End-to-end tests mostly wait on servers, so more of them run at once than there are cores.
TEST_THREADS ?= 6

.PHONY: test lint servers

## Everything that CI checks. ONLY=shrink runs just the tests with that in their names.
test: servers lint
	cargo test --locked --workspace --no-fail-fast -- --test-threads $(TEST_THREADS) $(ONLY)

## Formatting, lints, and a check of the crate as a user builds it, with no dev-dependencies.
lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo check --locked

## Installs into .servers/ each server that PATH does not offer in a suitable version.
servers:
	@scripts/servers install
