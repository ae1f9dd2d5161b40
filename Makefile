# `make help` lists the targets.

# One set of flags for building, vetting, linting and testing, so that all share one build cache.
export CGO_ENABLED := 0
export GOFLAGS := -buildvcs=false -trimpath -tags=grpcnotrace

MODULES := $(shell sed -n 's|^\t\./||p' go.work)
MAINS := $(wildcard $(addsuffix /cmd/kermo*,$(MODULES)))
PROGRAMS := $(addprefix bin/,$(notdir $(MAINS)))
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.DEFAULT_GOAL := build
.DELETE_ON_ERROR:
.PHONY: help build build-core programs packages clean FORCE

include build/outside.mk
include build/cluster.mk
include build/release.mk
include build/checks.mk
include build/peer.mk
include build/prometheus.mk
include build/vm.mk
include build/faults.mk

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | sort | expand -t 14

build: build-core bin/images/metrics-server.tar ## build the daemons, what a cluster needs beside them, and the images into bin/

# What a local cluster needs without its optional add-ons, and so all that `make up` and `make test` wait for.
build-core: programs outside images

programs: $(PROGRAMS) ## build Kermo's own programs

# Go knows better than make whether a program is stale.
$(PROGRAMS): bin/%: FORCE
	@echo "building $*"
	@go build -ldflags='-s -w' -o $@ ./$(filter %/$*,$(MAINS))

packages: ## install the system packages that are missing
	@build/install-packages

clean: ## remove what was built
	rm -rf bin dist .cache
