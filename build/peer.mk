# The suites that run beside upstream's binaries. Set KERMO_PEER_DIR to use binaries that you have.

PEER_VERSION := 1.34.3
export KERMO_PEER_DIR ?= $(CURDIR)/.cache/peer/bin
.PHONY: peer test-peer bench bench-scale

peer: ## install upstream's binaries and real clients into .cache/peer, with micromamba
	@[ -x "$$KERMO_PEER_DIR/kube-apiserver" ] && exit; \
	[ "$$KERMO_PEER_DIR" = "$(CURDIR)/.cache/peer/bin" ] || { echo "$$KERMO_PEER_DIR has no kube-apiserver" >&2; exit 1; }; \
	command -v micromamba >/dev/null || { echo "install micromamba, or set KERMO_PEER_DIR to a folder with upstream $(PEER_VERSION)'s binaries" >&2; exit 1; }; \
	micromamba create -y -q -p "$(CURDIR)/.cache/peer" -c conda-forge \
		kubernetes-server=$(PEER_VERSION) kubernetes-client=$(PEER_VERSION) kubernetes-helm=4.2 python-kubernetes=35 k9s rclone

test-peer: packages build-core peer ## run the black-box suites with the tests that compare with upstream
	@build/install-packages systemd dbus
	$(go-test-as-root) -tags=grpcnotrace,peer -timeout=120m ./test/...
	KERMO_PEER=controller-manager $(go-test-as-root) -tags=grpcnotrace,peer -timeout=120m ./test/controllers
	@build/install-packages dbus-daemon
	KERMO_PEER=kubelet $(go-test-as-root) -tags=grpcnotrace,slow -timeout=30m -skip=AmidCrashes ./test/kubelet

bench: packages build-core peer ## measure beside upstream; BENCH=PATTERN picks some of the runs
	@[ -n "$$KERMO_CORPUS" ] || echo "skipping the workload with other projects' CRDs: KERMO_CORPUS is not set"
	$(go-test-as-root) -tags=grpcnotrace,bench -timeout=180m -v -run='$(BENCH)' -skip='TestScale$(if $(KERMO_CORPUS),,|WithDefinitions)' ./test/bench

bench-scale: packages build-core peer ## grow a cluster to 5,000 simulated nodes, and upstream's as far as it gets
	$(go-test-as-root) -tags=grpcnotrace,bench -timeout=240m -v -run=TestScale ./test/bench
