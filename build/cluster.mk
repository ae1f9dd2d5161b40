# Images, and the local cluster.

IMAGES := $(patsubst %,bin/images/%.tar,apiserver scheduler controller-manager cloud-controller-manager kubelet proxy netd etcd-ops etcd coredns pause demo)
HELPERS := bin/mkimage bin/pause bin/demo

.PHONY: images up down
images: $(IMAGES) ## build the OCI images into bin/images/

$(HELPERS): bin/%: FORCE
	@go build -ldflags='-s -w' -o $@ ./build/cmd/$*

# $(call image,FLAGS) wraps the rule's first prerequisite. mkimage leaves an unchanged archive alone.
image = @bin/mkimage -o $@ $(SYSROOT:%=-sysroot %) $(1) $<

# A daemon also goes by its upstream twin's name, so that a manifest can change image and nothing else.
$(patsubst %,bin/images/%.tar,apiserver scheduler controller-manager): bin/images/%.tar: bin/kermo-% bin/mkimage
	$(call image,-alias kube-$*)
bin/images/cloud-controller-manager.tar: bin/kermo-cloud-controller-manager bin/mkimage
	$(call image,-alias cloud-controller-manager)
bin/images/kubelet.tar: bin/kermo-kubelet bin/mkimage
	$(call image,-alias kubelet)
bin/images/proxy.tar: bin/kermo-proxy bin/mkimage | packages
	$(call image,-alias kube-proxy -tool nft -tool iptables)
bin/images/netd.tar: bin/kermo-netd bin/mkimage | packages
	$(call image,-tool nft)
bin/images/etcd-ops.tar: bin/kermo-etcd-ops bin/mkimage
	$(call image)
bin/images/etcd.tar bin/images/coredns.tar bin/images/metrics-server.tar: bin/images/%.tar: bin/% bin/mkimage
	$(call image)
bin/images/pause.tar: bin/pause bin/mkimage
	$(call image,-user 65535:65535)
bin/images/demo.tar: bin/demo bin/mkimage
	$(call image)

bin/coredns: $(call pin,coredns) build/coredns/main.go
	@echo "building CoreDNS $(call pinned,coredns,github.com/coredns/coredns)"
	@$(call go-build-in,coredns) -ldflags='-s -w' -o ../../$@ .
	@touch $@

METRICS_SERVER_VERSION = $(call pinned,metrics-server,sigs.k8s.io/metrics-server)
bin/metrics-server: $(call pin,metrics-server)
	@echo "building metrics-server $(METRICS_SERVER_VERSION)"
	@$(call go-build-in,metrics-server) -ldflags='-s -w -X k8s.io/client-go/pkg/version.gitVersion=$(METRICS_SERVER_VERSION)' -o ../../bin/ tool
	@touch $@

# DIR holds the cluster. UP_FLAGS go to `kermoadm local up`, as in `make up UP_FLAGS=--offline`.
DIR = .kermo
KUBECTL = bin/kubectl --kubeconfig=$(DIR)/kubeconfig --cache-dir=$(DIR)/cache

up: packages build-core $(if $(findstring metrics-server,$(UP_FLAGS)),bin/images/metrics-server.tar) ## build, start a local cluster and run the example on it
	@bin/kermoadm local up --dir=$(DIR) $(UP_FLAGS)
	@$(KUBECTL) apply -f manifests/examples/web.yaml
	@$(KUBECTL) rollout status deployment/web --timeout=3m
	@url=$$(bin/kermoadm local url --dir=$(DIR) 30080) || exit; \
	for try in $$(seq 60); do answer=$$(bin/demo get $$url 2>&1) && break; sleep 0.5; [ $$try -lt 60 ] || { echo "$$answer" >&2; exit 1; }; done; \
	printf '\nThe example answers with the name of one of its pods:\n\n  curl %s\n\n`make down` removes the cluster.\n' $$url

# An existing kermoadm will do, so that a tree that does not compile can still be cleaned up after.
down: $(if $(wildcard bin/kermoadm),,bin/kermoadm) ## remove the local cluster
	@bin/kermoadm local down --dir=$(DIR)
