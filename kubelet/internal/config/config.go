// Package config reads upstream's KubeletConfiguration and flags into one checked value. Flags win
// over drop-in files, and those over --config. Whatever is set and has no effect is named.
package config

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"kermo.dev/staging/configfile"
)

// Config is everything that the kubelet was told. After Load, no pointer that it reads is nil.
type Config struct {
	kubeletconfig.KubeletConfiguration

	// These are flags only.
	Kubeconfig, BootstrapKubeconfig string
	RootDir, CertDir                string
	NodeName                        string
	NodeIPs                         []net.IP
	NodeLabels                      map[string]string
	CloudProvider                   string
	RuntimeEvents                   bool
	DrainConnections                bool
	OfflineRestart                  bool

	// These are parsed from the text above.
	Reserved       corev1.ResourceList
	Thresholds     []Threshold
	MaxLogBytes    int64
	ShutdownStages []ShutdownStage // lowest priority first

	file, dir, nodeIP, nodeLabels string
	overrides                     []*override
}

// AddFlags declares the kubelet's flags.
func (c *Config) AddFlags(fs *pflag.FlagSet) {
	fs.StringVar(&c.file, "config", "", "a KubeletConfiguration file")
	fs.StringVar(&c.dir, "config-dir", "", "a folder of *.conf files that are applied over --config, in the order of their names")
	fs.StringVar(&c.Kubeconfig, "kubeconfig", "", "how to reach the API; without it only static pods run")
	fs.StringVar(&c.BootstrapKubeconfig, "bootstrap-kubeconfig", "", "credentials with which to ask for a client certificate while --kubeconfig has no valid one")
	fs.StringVar(&c.RootDir, "root-dir", "/var/lib/kubelet", "the folder for volumes and state")
	fs.StringVar(&c.CertDir, "cert-dir", "/var/lib/kubelet/pki", "the folder for the kubelet's certificates")
	fs.StringVar(&c.NodeName, "hostname-override", "", "the node's name, if not the host's")
	fs.StringVar(&c.nodeIP, "node-ip", "", "the node's address, or one of each family; by default that of the default route's link")
	fs.StringVar(&c.nodeLabels, "node-labels", "", "key=value pairs with which the node registers")
	fs.StringVar(&c.CloudProvider, "cloud-provider", "", `"external" leaves the node's addresses to a cloud controller manager`)
	fs.BoolVar(&c.RuntimeEvents, "runtime-events", true, "follow the runtime's container events; false lists its containers every second")
	fs.BoolVar(&c.DrainConnections, "drain-connections", true, "send SIGTERM to a deleted pod behind a Service only once new connections have stopped")
	fs.BoolVar(&c.OfflineRestart, "offline-restart", false, "keep pods and their secrets on disk, and start them after a reboot while no apiserver answers")
	c.addOverrides(fs)
}

// Load completes the configuration once the flags are parsed, and returns warnings for the log.
func (c *Config) Load() (warnings []error, err error) {
	files, err := c.files()
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		more, err := c.read(file)
		if err != nil {
			return nil, err
		}
		warnings = append(warnings, more...)
	}
	for _, o := range c.overrides {
		if err := o.apply(&c.KubeletConfiguration); err != nil {
			return nil, err
		}
	}
	more, err := unsupported(&c.KubeletConfiguration)
	if err != nil {
		return nil, err
	}
	setDefaults(&c.KubeletConfiguration)
	return slices.Concat(warnings, more, c.straySignals()), c.check()
}

func (c *Config) files() (files []string, err error) {
	if c.file != "" {
		files = append(files, c.file)
	}
	if c.dir != "" {
		err = filepath.WalkDir(c.dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() && strings.HasSuffix(path, ".conf") {
				files = append(files, path)
			}
			return err
		})
	}
	return files, err
}

func (c *Config) read(file string) (warnings []error, err error) {
	doc, err := configfile.ReadOne(file)
	if err != nil {
		return nil, err
	}
	if version := kubeletconfig.SchemeGroupVersion.String(); doc.APIVersion != version || doc.Kind != "KubeletConfiguration" {
		return nil, doc.Problem("kind", "want a KubeletConfiguration of %s, not %q of %q", version, doc.Kind, doc.APIVersion)
	}
	if warnings, err = doc.Decode(&c.KubeletConfiguration); err != nil {
		return nil, err
	}
	paths := []*string{&c.StaticPodPath, &c.PodLogsDir, &c.TLSCertFile, &c.TLSPrivateKeyFile, &c.Authentication.X509.ClientCAFile, c.ResolverConfig}
	for _, path := range paths {
		if path != nil && *path != "" && !filepath.IsAbs(*path) {
			if *path, err = filepath.Abs(filepath.Join(filepath.Dir(file), *path)); err != nil {
				return nil, err
			}
		}
	}
	return warnings, nil
}

// field finds a setting by its path in the file, such as "authentication.webhook.enabled".
func field(c *kubeletconfig.KubeletConfiguration, path string) reflect.Value {
	value := reflect.ValueOf(c).Elem()
	for name := range strings.SplitSeq(path, ".") {
		for f, inner := range value.Fields() {
			if tag, _, _ := strings.Cut(f.Tag.Get("json"), ","); tag == name {
				value = inner
			}
		}
	}
	return value
}

// unsupported names each setting that has no effect, and refuses those whose loss would weaken security.
func unsupported(c *kubeletconfig.KubeletConfiguration) (warnings []error, err error) {
	for _, path := range slices.Sorted(maps.Keys(inert)) {
		value := field(c, path)
		if value.IsZero() || (value.Kind() == reflect.Map || value.Kind() == reflect.Slice) && value.Len() == 0 {
			continue
		}
		switch rule := inert[path]; {
		case slices.Contains(rule.harmless, fmt.Sprint(reflect.Indirect(value))):
		case rule.refuse:
			err = errors.Join(err, fmt.Errorf("%s is refused: %s", path, rule.why))
		default:
			warnings = append(warnings, fmt.Errorf("%s has no effect: %s", path, rule.why))
		}
	}
	if other := slices.DeleteFunc(slices.Clone(c.EnforceNodeAllocatable), func(s string) bool { return s == "pods" || s == "none" }); len(other) > 0 {
		warnings = append(warnings, fmt.Errorf("enforceNodeAllocatable %v has no effect: %s", other, ownCgroups))
	}
	return warnings, err
}

func (c *Config) resolveNode() (err error) {
	if c.NodeName == "" {
		if c.NodeName, err = os.Hostname(); err != nil {
			return err
		}
	}
	c.NodeName = strings.ToLower(strings.TrimSpace(c.NodeName))
	for _, text := range list(c.nodeIP) {
		ip := net.ParseIP(text)
		if ip == nil {
			return fmt.Errorf("--node-ip: %q is not an IP address", text)
		}
		c.NodeIPs = append(c.NodeIPs, ip)
	}
	if ips := c.NodeIPs; len(ips) > 2 || len(ips) == 2 && (ips[0].To4() == nil) == (ips[1].To4() == nil) {
		return errors.New("--node-ip takes one address, or one of IPv4 and one of IPv6")
	}
	if c.NodeLabels, err = pairs(c.nodeLabels); err != nil {
		return fmt.Errorf("--node-labels: %w", err)
	}
	return nil
}
