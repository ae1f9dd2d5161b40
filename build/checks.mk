# Linters and test suites.

.PHONY: lint test test-unit test-integration tidy
PACKAGES := $(MODULES:%=./%/...)

lint: bin/golangci-lint ## run golangci-lint and go vet, and check that each module builds alone
	bin/golangci-lint run $(PACKAGES)
	go vet $(PACKAGES)
	@for module in $(MODULES); do \
		echo "checking $$module alone"; \
		GOWORK=off go -C $$module list -deps -test -export ./... >/dev/null || exit; \
	done

test: test-unit test-integration ## run the unit, integration and end-to-end tests

test-unit: packages bin/etcd ## run the tests inside each module
	go test $(filter-out ./test/...,$(PACKAGES))

# The suites make namespaces and mounts, so only they run as root; compiling does not.
test-integration: packages build ## run the black-box suites of test/
	go test $(if $(SUDO),-exec '$(SUDO) --preserve-env env PATH=$(PATH):/usr/sbin') -count=1 -p=1 -timeout=20m ./test/...

tidy: ## tidy every module, at one version of each dependency
	go work sync
	@for module in $(MODULES); do GOWORK=off go -C $$module mod tidy || exit; done
