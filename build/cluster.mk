# Images, and the local cluster.

IMAGES := $(patsubst %,bin/images/%.tar,apiserver scheduler controller-manager kubelet proxy netd etcd pause demo)
HELPERS := bin/mkimage bin/pause bin/demo

.PHONY: images up down
images: $(IMAGES) ## build the OCI images into bin/images/

$(HELPERS): bin/%: FORCE
	@go build -ldflags='-s -w' -o $@ ./build/cmd/$*

# $(call image,FLAGS) wraps the rule's first prerequisite. mkimage leaves an unchanged archive alone.
image = @bin/mkimage -o $@ $(1) $<

# A daemon also goes by its upstream twin's name, so that a manifest can change image and nothing else.
$(patsubst %,bin/images/%.tar,apiserver scheduler controller-manager): bin/images/%.tar: bin/kermo-% bin/mkimage
	$(call image,-alias kube-$*)
bin/images/kubelet.tar: bin/kermo-kubelet bin/mkimage
	$(call image,-alias kubelet)
bin/images/proxy.tar: bin/kermo-proxy bin/mkimage | packages
	$(call image,-alias kube-proxy -tool nft -tool iptables)
bin/images/netd.tar: bin/kermo-netd bin/mkimage | packages
	$(call image,-tool nft)
bin/images/etcd.tar: bin/etcd bin/mkimage
	$(call image)
bin/images/pause.tar: bin/pause bin/mkimage
	$(call image,-user 65535:65535)
bin/images/demo.tar: bin/demo bin/mkimage
	$(call image)
