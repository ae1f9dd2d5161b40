package main

import "kermo.dev/staging/daemon"

// unsupported are upstream's flags for serving and storage that Kermo does not act on.
var unsupported = []daemon.Unsupported{{
	Flags: []string{"watch-cache-sizes"}, Switches: []string{"watch-cache"}, Harmless: []string{"true"},
	Reason: "every resource but Events is cached, and --watch-history-mib sizes the history",
}, {
	Flags: []string{"storage-backend", "storage-media-type"}, Harmless: []string{"etcd3", "application/vnd.kubernetes.protobuf"},
	Reason: "objects are stored in etcd 3, built-in ones as protobuf; JSON that is already there is read",
}, {
	Flags: []string{
		"delete-collection-workers", "etcd-count-metric-poll-period", "etcd-db-metric-poll-interval", "lease-reuse-duration-seconds",
		"livez-grace-period", "storage-initialization-timeout", "shutdown-watch-termination-grace-period", "max-connection-bytes-per-sec",
	},
	Switches: []string{"shutdown-send-retry-after", "permit-address-sharing", "permit-port-sharing", "contention-profiling", "enable-logs-handler"},
	Harmless: []string{"false"},
	Reason:   "Kermo has no such setting",
}, {
	Switches: []string{"enable-garbage-collector"}, Harmless: []string{"true"},
	Reason: "propagation policies are always honoured",
}, {
	Flags:    []string{"emulated-version"},
	Switches: []string{"emulation-forward-compatible", "runtime-config-emulation-forward-compatible"}, Harmless: []string{"false", "1.34", "kube=1.34"},
	Reason: "the API level is fixed",
}, {
	Flags: []string{
		"cors-allowed-origins", "goaway-chance", "tls-sni-cert-key", "debug-socket-path", "tracing-config-file",
		"peer-advertise-ip", "peer-advertise-port", "peer-ca-file",
		"coordinated-leadership-lease-duration", "coordinated-leadership-renew-deadline", "coordinated-leadership-retry-period",
	},
	Harmless: []string{"", "0"},
	Reason:   "Kermo lacks this feature",
}, {
	Switches: []string{"aggregator-reject-forwarding-redirect"}, Harmless: []string{"true"},
	Reason: "redirects from aggregated servers are always refused",
}, {
	Flags: []string{"egress-selector-config-file"}, Harmless: []string{""}, Refuse: true,
	Reason: "Kermo would dial nodes and webhooks directly, and not through the proxy that it names",
}, {
	Flags: []string{"admission-control"}, Harmless: []string{""}, Refuse: true,
	Reason: "use --enable-admission-plugins and --disable-admission-plugins",
}, {
	Flags: []string{"service-account-signing-endpoint"}, Harmless: []string{""}, Refuse: true,
	Reason: "tokens are signed only with --service-account-signing-key-file",
}}
