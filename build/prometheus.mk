# The programs that test/observe runs. Debian's Prometheus is built without Kubernetes discovery, and
# conda-forge's comes without promtool, so each gives one. Nothing is installed on the system.

PROMETHEUS := .cache/prometheus
.PHONY: prometheus
prometheus: $(PROMETHEUS)/bin/promtool ## put Prometheus and promtool in .cache/prometheus; needs micromamba

$(PROMETHEUS)/bin/prometheus:
	@command -v micromamba >/dev/null || { echo "install micromamba, or put prometheus and promtool in $(@D)" >&2; exit 1; }
	micromamba create -y -q -p "$(CURDIR)/$(PROMETHEUS)" -c conda-forge prometheus=2.34

# Newer distributions give promtool a package of its own.
$(PROMETHEUS)/bin/promtool: | $(PROMETHEUS)/bin/prometheus
	cd $(PROMETHEUS) && { apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus; } && \
		dpkg-deb --fsys-tarfile prom*.deb | tar -x --strip-components=2 ./usr/bin/promtool && rm prom*.deb

test-slow: prometheus
