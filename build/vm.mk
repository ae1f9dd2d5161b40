# The suites that need another kernel than the host's. Set KERMO_VM_DIR to share the guest between clones.

export KERMO_VM_DIR ?= $(CURDIR)/.cache/vm
.PHONY: guest test-vm test-vm-peer

guest: ## install QEMU, and unpack Debian's kernel into .cache/vm
	@build/install-packages qemu-system-x86 kmod systemd dbus
	@build/fetch-guest "$$KERMO_VM_DIR"

test-vm: packages build guest ## run the tests named TestVM... in a virtual machine: cgroup v2, systemd, IPVS
	$(go-test-as-root) -tags=grpcnotrace,vm -timeout=60m -v -run='^TestVM' ./test/...

test-vm-peer: packages build guest peer ## run the tests that need both a virtual machine and upstream's binaries
	@build/install-packages ipset
	$(go-test-as-root) -tags=grpcnotrace,vm,peer -timeout=30m -v -run='^TestVM.*Upstream' ./test/network ./test/kubelet
