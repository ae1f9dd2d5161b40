# Other people's programs, each built from the module that its folder here pins.

OUTSIDE := bin/etcd bin/containerd bin/runc bin/kubectl bin/cni/bridge
.PHONY: outside
outside: $(OUTSIDE) ## build etcd, containerd, runc, kubectl and the CNI plugins

# $(call pinned,FOLDER,MODULE) is the version of MODULE that build/FOLDER/go.mod names.
pinned = $(shell awk '{ for (i = 1; i < NF; i++) if ($$i == "$(2)" && $$(i+1) ~ /^v/) print $$(i+1) }' build/$(1)/go.mod)
pin = build/$(1)/go.mod build/$(1)/go.sum
go-build-in = GOWORK=off go -C build/$(1) build

bin/etcd: $(call pin,etcd)
	@echo "building etcd $(call pinned,etcd,go.etcd.io/etcd/server/v3)"
	@$(call go-build-in,etcd) -ldflags='-s -w' -o ../../$@ go.etcd.io/etcd/server/v3
	@touch $@

bin/etcdctl bin/etcdutl: bin/%: $(call pin,etcd)
	@echo "building $* $(call pinned,etcd,go.etcd.io/etcd/$*/v3)"
	@$(call go-build-in,etcd) -ldflags='-s -w' -o ../../$@ go.etcd.io/etcd/$*/v3
	@touch $@

bin/crictl: $(call pin,crictl)
	@echo "building crictl $(call pinned,crictl,sigs.k8s.io/cri-tools)"
	@$(call go-build-in,crictl) -ldflags='-s -w -X sigs.k8s.io/cri-tools/pkg/version.Version=$(call pinned,crictl,sigs.k8s.io/cri-tools)' -o ../../$@ tool
	@touch $@

# Also builds containerd-shim-runc-v2 and ctr.
bin/containerd: $(call pin,containerd)
	@echo "building containerd $(call pinned,containerd,github.com/containerd/containerd/v2)"
	@$(call go-build-in,containerd) -tags=grpcnotrace,no_btrfs,no_devmapper,no_zfs -ldflags='-s -w' -o ../../bin/ tool
	@touch $@

bin/runc: $(call pin,runc) | packages
	@echo "building runc $(call pinned,runc,github.com/opencontainers/runc)"
	@CGO_ENABLED=1 $(call go-build-in,runc) -tags=seccomp -ldflags='-s -w' -o ../../bin/ tool
	@touch $@

bin/cni/bridge: $(call pin,cni)
	@echo "building the CNI plugins $(call pinned,cni,github.com/containernetworking/plugins)"
	@$(call go-build-in,cni) -ldflags='-s -w' -o ../../bin/cni/ tool
	@touch $@

# The module's v0.MINOR.PATCH is kubectl's v1.MINOR.PATCH, which only the linker can tell it.
KUBECTL_VERSION = $(patsubst v0.%,v1.%,$(call pinned,kubectl,k8s.io/kubectl))
KUBECTL_STAMP = $(foreach package,k8s.io/component-base/version k8s.io/client-go/pkg/version, \
	-X $(package).gitVersion=$(KUBECTL_VERSION) -X $(package).gitMajor=1 \
	-X $(package).gitMinor=$(word 2,$(subst ., ,$(KUBECTL_VERSION))))

bin/kubectl: $(call pin,kubectl) build/kubectl/main.go
	@echo "building kubectl $(KUBECTL_VERSION)"
	@$(call go-build-in,kubectl) -ldflags='-s -w $(KUBECTL_STAMP)' -o ../../$@ .
	@touch $@

bin/golangci-lint: $(call pin,golangci-lint)
	@echo "building golangci-lint $(call pinned,golangci-lint,github.com/golangci/golangci-lint/v2)"
	@$(call go-build-in,golangci-lint) -ldflags='-s -w' -o ../../bin/ tool
	@touch $@
