package serve

import (
	"time"

	"github.com/spf13/pflag"

	"kermo.dev/staging/daemon"
)

// Options are upstream's secure-serving and delegated authentication and authorization flags.
type Options struct {
	BindAddress string
	SecurePort  int // 0 serves nothing
	Profiling   bool

	CertFile, KeyFile string
	MinVersion        string
	CipherSuites      []string

	ClientCAFile             string
	AuthenticationKubeconfig string
	SkipLookup               bool
	TokenTTL                 time.Duration

	AuthorizationKubeconfig string
	AlwaysAllowPaths        []string
	AllowedTTL, DeniedTTL   time.Duration
}

// Defaults returns upstream's settings for a daemon on a port.
func Defaults(port int) Options {
	return Options{
		BindAddress: "0.0.0.0", SecurePort: port, Profiling: true,
		AlwaysAllowPaths: []string{"/healthz", "/readyz", "/livez"},
		TokenTTL:         10 * time.Second, AllowedTTL: 10 * time.Second, DeniedTTL: 10 * time.Second,
	}
}

// AddFlags declares the flags, with the present values as their defaults.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.StringVar(&o.BindAddress, "bind-address", o.BindAddress, "address on which to serve health and metrics")
	fs.IntVar(&o.SecurePort, "secure-port", o.SecurePort, "HTTPS port; 0 serves nothing")
	fs.BoolVar(&o.Profiling, "profiling", o.Profiling, "serve /debug/pprof and /debug/flags/v to authorized callers")
	fs.StringVar(&o.CertFile, "tls-cert-file", o.CertFile, "serving certificate, reloaded when it changes; self-signed if not given")
	fs.StringVar(&o.KeyFile, "tls-private-key-file", o.KeyFile, "key of --tls-cert-file")
	fs.StringVar(&o.MinVersion, "tls-min-version", o.MinVersion, "oldest TLS version to accept, such as VersionTLS13")
	fs.StringSliceVar(&o.CipherSuites, "tls-cipher-suites", o.CipherSuites, "cipher suites to accept before TLS 1.3")
	fs.StringVar(&o.ClientCAFile, "client-ca-file", o.ClientCAFile, "CAs of client certificates; the cluster's if not given")
	fs.StringVar(&o.AuthenticationKubeconfig, "authentication-kubeconfig", o.AuthenticationKubeconfig, "kubeconfig with which to have tokens reviewed")
	fs.BoolVar(&o.SkipLookup, "authentication-skip-lookup", o.SkipLookup, "do not ask the cluster for its client CA")
	fs.DurationVar(&o.TokenTTL, "authentication-token-webhook-cache-ttl", o.TokenTTL, "how long to remember a token's review")
	fs.StringVar(&o.AuthorizationKubeconfig, "authorization-kubeconfig", o.AuthorizationKubeconfig, "kubeconfig with which to have access reviewed")
	fs.StringSliceVar(&o.AlwaysAllowPaths, "authorization-always-allow-paths", o.AlwaysAllowPaths, "paths open to anyone; a final * matches any rest")
	fs.DurationVar(&o.AllowedTTL, "authorization-webhook-cache-authorized-ttl", o.AllowedTTL, "how long to remember that access was allowed")
	fs.DurationVar(&o.DeniedTTL, "authorization-webhook-cache-unauthorized-ttl", o.DeniedTTL, "how long to remember that access was denied")
}

// UnsupportedFlags are upstream's other serving flags. Add them to the daemon's own.
var UnsupportedFlags = []daemon.Unsupported{{
	Flags: []string{
		"requestheader-client-ca-file", "requestheader-allowed-names", "requestheader-username-headers",
		"requestheader-uid-headers", "requestheader-group-headers", "requestheader-extra-headers-prefix",
	},
	Reason: "this port takes certificates and tokens, not identities passed on by a proxy",
}, {
	Flags:  []string{"cert-dir", "tls-sni-cert-key"},
	Reason: "this port serves --tls-cert-file, or else a self-signed certificate kept in memory",
}, {
	Flags:    []string{"http2-max-streams-per-connection"},
	Switches: []string{"permit-address-sharing", "permit-port-sharing", "disable-http2-serving", "contention-profiling"},
	Reason:   "this port's listener and profiles have fixed settings", Harmless: []string{"false", "0"},
}, {
	Switches: []string{"authentication-tolerate-lookup-failure"},
	Reason:   "client certificates are refused until the cluster's CA can be read", Harmless: []string{"true"},
}}
