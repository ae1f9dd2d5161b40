# Installing from a clone, and the archives and packages of a release.

VERSION := $(shell sed -n 's/^const Kermo = "\(.*\)"/\1/p' staging/version/version.go)
HOST_ARCH := $(shell go env GOHOSTARCH 2>/dev/null)
TOOLS := bin/etcdctl bin/etcdutl bin/crictl
.PHONY: tools install release

tools: $(TOOLS) ## build etcdctl, etcdutl and crictl

PREFIX = /usr/local

# It builds nothing, so that `sudo make install` leaves no file of root's in the clone.
install: ## install what `make build tools` built under PREFIX (/usr/local)
	@build/install-tree bin '$(DESTDIR)$(PREFIX)' $(notdir $(PROGRAMS))
	@build/link-tools '$(DESTDIR)$(PREFIX)'

ARCHS = amd64 arm64
# From 1, the quickest, to 9.
COMPRESSION = 6

release: $(ARCHS:%=release-%) ## build tarballs and .debs into dist/; ARCHS=amd64 picks architectures
	cd dist && sha256sum $(foreach arch,$(ARCHS),kermo-$(VERSION)-linux-$(arch).tar.gz kermo_$(VERSION)_$(arch).deb) >SHA256SUMS

package = build/package $(1) $(VERSION) $(2) $(COMPRESSION) $(notdir $(PROGRAMS))

release-$(HOST_ARCH): packages build tools
	$(call package,bin,$(HOST_ARCH))

# Another architecture is built by the same rules, in a copy of the sources that has a bin/ of its own.
# Its nft, iptables and libseccomp come from Debian's packages for it.
CROSS = $(CURDIR)/.cache/cross/$*
TRIPLET_amd64 = x86_64-linux-gnu
TRIPLET_arm64 = aarch64-linux-gnu

release-%: bin/kermoadm FORCE
	$(if $(TRIPLET_$*),,$(error ARCHS takes amd64 and arm64, not $*))
	build/install-packages gcc-$(subst _,-,$(TRIPLET_$*)) libc6-dev-$*-cross
	build/fetch-sysroot $* $(CROSS)/sysroot
	+@mkdir -p $(CROSS)/src && find $(CROSS)/src -mindepth 1 -maxdepth 1 ! -name bin -exec rm -rf {} +
	+@cp -a Makefile go.work* $(MODULES) $(CROSS)/src/
	GOARCH=$* CC=$(TRIPLET_$*)-gcc PKG_CONFIG_SYSROOT_DIR=$(CROSS)/sysroot PKG_CONFIG_LIBDIR=$(CROSS)/sysroot/usr/lib/$(TRIPLET_$*)/pkgconfig \
		$(MAKE) -C $(CROSS)/src SYSROOT=$(CROSS)/sysroot $(CROSS_TARGETS)
	$(call package,$(CROSS)/src/bin,$*)

CROSS_TARGETS = build tools

# It runs here, whatever it is that it wraps.
bin/mkimage: export GOARCH = $(HOST_ARCH)
