package cluster

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"kermo.dev/staging/configfile"
	"kermo.dev/staging/serve"
)

// Access says how to reach etcd.
type Access struct {
	Endpoints         []string
	CACert, Cert, Key string
	KubernetesDir     string
	// Timeout bounds one question. Snapshots, compaction and defragmentation have longer limits of their own.
	Timeout time.Duration

	dialTimeout time.Duration
}

// AddFlags declares etcdctl's connection flags.
func (a *Access) AddFlags(flags *pflag.FlagSet) {
	flags.StringSliceVar(&a.Endpoints, "endpoints", nil, "client URLs of one or more members (or ETCDCTL_ENDPOINTS)")
	flags.StringVar(&a.CACert, "cacert", "", "CA bundle that verifies the members (or ETCDCTL_CACERT)")
	flags.StringVar(&a.Cert, "cert", "", "client certificate (or ETCDCTL_CERT)")
	flags.StringVar(&a.Key, "key", "", "its key (or ETCDCTL_KEY)")
	flags.StringVar(&a.KubernetesDir, "kubernetes-dir", "/etc/kubernetes", "where a control-plane host has what the flags above leave out")
	flags.DurationVar(&a.Timeout, "command-timeout", 5*time.Second, "how long a member may take to answer a question")
	flags.DurationVar(&a.dialTimeout, "dial-timeout", 5*time.Second, "how long a connection may take to open")
}

// complete fills what the flags left out: from etcdctl's variables, and then from the host's files.
func (a *Access) complete() error {
	if a.Timeout <= 0 || a.dialTimeout <= 0 {
		return errors.New("--command-timeout and --dial-timeout must be positive")
	}
	if list := os.Getenv("ETCDCTL_ENDPOINTS"); len(a.Endpoints) == 0 && list != "" {
		a.Endpoints = strings.Split(list, ",")
	}
	a.CACert = cmp.Or(a.CACert, os.Getenv("ETCDCTL_CACERT"))
	a.Cert, a.Key = cmp.Or(a.Cert, os.Getenv("ETCDCTL_CERT")), cmp.Or(a.Key, os.Getenv("ETCDCTL_KEY"))
	if (a.Cert == "") != (a.Key == "") {
		return errors.New("--cert and --key go together")
	}
	if len(a.Endpoints) > 0 && a.CACert+a.Cert != "" {
		return nil
	}
	found, err := onHost(a.KubernetesDir)
	if len(a.Endpoints) == 0 {
		if a.Endpoints = found.Endpoints; err != nil {
			return fmt.Errorf("finding etcd: %w", err)
		} else if len(a.Endpoints) == 0 {
			return fmt.Errorf("%s is not that of a control-plane host: give --endpoints, --cacert, --cert and --key", a.KubernetesDir)
		}
	}
	a.CACert = cmp.Or(a.CACert, found.CACert)
	if a.Cert == "" {
		a.Cert, a.Key = found.Cert, found.Key
	}
	return nil
}

// onHost returns the apiserver's way to etcd, or on a host with etcd alone, that of kubeadm's health check.
func onHost(dir string) (found Access, err error) {
	var pod struct {
		Spec struct {
			Containers []struct {
				Command []string `json:"command"`
				Args    []string `json:"args"`
			} `json:"containers"`
		} `json:"spec"`
	}
	if _, err = configfile.Load(filepath.Join(dir, "manifests", "kube-apiserver.yaml"), &pod); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return found, err
	}
	for _, c := range pod.Spec.Containers {
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		flags.ParseErrorsAllowlist.UnknownFlags = true
		flags.StringSliceVar(&found.Endpoints, "etcd-servers", nil, "")
		flags.StringVar(&found.CACert, "etcd-cafile", "", "")
		flags.StringVar(&found.Cert, "etcd-certfile", "", "")
		flags.StringVar(&found.Key, "etcd-keyfile", "", "")
		if err := flags.Parse(slices.Concat(c.Command, c.Args)); err != nil || len(found.Endpoints) > 0 {
			return found, err
		}
	}
	pki := filepath.Join(dir, "pki", "etcd")
	if _, err := os.Stat(filepath.Join(pki, "healthcheck-client.crt")); err != nil {
		return Access{}, nil
	}
	return Access{Endpoints: []string{"https://127.0.0.1:2379"}, CACert: filepath.Join(pki, "ca.crt"),
		Cert: filepath.Join(pki, "healthcheck-client.crt"), Key: filepath.Join(pki, "healthcheck-client.key")}, nil
}

// tls follows the client certificate's files, since the daemon outlives a certificate.
func (a *Access) tls() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if a.CACert != "" {
		pool, err := serve.LoadCAPool(a.CACert)
		if err != nil {
			return nil, fmt.Errorf("--cacert: %w", err)
		}
		config.RootCAs = pool.Get()
	}
	if a.Cert != "" {
		pair, err := serve.LoadCertificate(a.Cert, a.Key)
		if err != nil {
			return nil, fmt.Errorf("--cert and --key: %w", err)
		}
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair.Get(), nil }
	}
	return config, nil
}
