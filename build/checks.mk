# Linters and test suites.

.PHONY: lint test test-unit test-integration test-slow tidy
PACKAGES := $(MODULES:%=./%/...)
ALL_TAGS := grpcnotrace,slow,peer,bench,vm,faults

# The suites make namespaces and mounts, so only they run as root; compiling does not.
go-test-as-root = go test $(if $(SUDO),-exec '$(SUDO) --preserve-env env "PATH=$(PATH):/usr/sbin"') -count=1 -p=1

lint: bin/golangci-lint ## run golangci-lint and go vet, and check that each module builds alone
	bin/golangci-lint run --build-tags=$(ALL_TAGS) $(PACKAGES)
	go vet -tags=$(ALL_TAGS) $(PACKAGES)
	@for module in $(MODULES); do \
		echo "building $$module alone"; \
		GOWORK=off go -C $$module list -deps -export ./... >/dev/null || exit; \
	done

test: test-unit test-integration ## run the unit, integration and end-to-end tests

test-unit: packages bin/etcd ## run the tests inside each module
	go test $(filter-out ./test/...,$(PACKAGES))

# These suites mostly wait for their clusters, so two run at a time.
test-integration: packages build-core ## run the black-box suites of test/
	@[ -n "$$KERMO_CORPUS" ] || echo "skipping the test of other projects' manifests: KERMO_CORPUS is not set"
	$(go-test-as-root) -p=2 -timeout=20m ./test/...

# The tests' own operator, apart from the images that every node gets.
bin/test/operator.tar: bin/mkimage FORCE
	@go build -ldflags='-s -w' -o bin/test/operator ./test/internal/operator/cmd/operator
	@bin/mkimage -o $@ -user 65534:65534 bin/test/operator

# The oldest etcd that kermo-etcd-ops works on.
bin/test/etcd-oldest: $(call pin,etcd-oldest)
	@$(call go-build-in,etcd-oldest) -ldflags='-s -w' -o ../../$@ go.etcd.io/etcd/server/v3
	@touch $@

test-slow: packages build tools bin/test/operator.tar bin/test/etcd-oldest ## run the black-box suites with the scenarios that take minutes
	@build/install-packages systemd dbus
	$(MAKE) release ARCHS=$(HOST_ARCH) COMPRESSION=1
	$(go-test-as-root) -tags=grpcnotrace,slow -timeout=90m ./test/...
	KERMO_RUNTIME_EVENTS=false $(go-test-as-root) -tags=grpcnotrace,slow -timeout=30m ./test/kubelet

tidy: ## tidy every module, at one version of each dependency
	go work sync
	@for module in $(MODULES); do GOWORK=off go -C $$module mod tidy || exit; done
