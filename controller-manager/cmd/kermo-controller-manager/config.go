package main

import (
	"cmp"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"kermo.dev/controller-manager/internal/controllers"
	"kermo.dev/controller-manager/internal/controllers/csr"
	"kermo.dev/controller-manager/internal/controllers/nodeipam"
	"kermo.dev/controller-manager/internal/controllers/serviceaccount"
	"kermo.dev/staging/configfile"
	"kermo.dev/staging/serve"
)

// complete checks the flags and reads the files that they name. It reports all faults at once.
func (o *options) complete(restConfig *rest.Config) error {
	return errors.Join(o.election.Validate(), o.checkNumbers(), o.readRanges(), o.readRootCA(restConfig), o.readTokenKey(), o.readSigners())
}

func (o *options) checkNumbers() (err error) {
	check := func(ok bool, flag, rule string) {
		if !ok {
			err = errors.Join(err, fmt.Errorf("--%s must be %s", flag, rule))
		}
	}
	c := &o.config
	for _, entry := range controllers.All {
		check(*o.workers[entry.Name] > 0, entry.WorkersFlag, "at least 1")
	}
	check(o.qps <= 0 || o.burst > 0, "kube-api-burst", "at least 1")
	check(c.Nodes.MonitorPeriod > 0, "node-monitor-period", "positive")
	check(c.Nodes.GracePeriod > 0, "node-monitor-grace-period", "positive")
	check(c.Nodes.StartupGracePeriod > 0, "node-startup-grace-period", "positive")
	check(c.CertificateLifetime > 0, "cluster-signing-duration", "positive")
	check(c.MaxEndpointsPerSlice > 0 && c.MaxEndpointsPerSlice <= 1000, "max-endpoints-per-slice", "between 1 and 1000")
	check(c.MaxMirroredAddresses > 0 && c.MaxMirroredAddresses <= 1000, "mirroring-max-endpoints-per-subset", "between 1 and 1000")
	check(c.Autoscaler.Period > 0, "horizontal-pod-autoscaler-sync-period", "positive")
	check(c.Autoscaler.Tolerance >= 0, "horizontal-pod-autoscaler-tolerance", "at least 0")
	return err
}

func parseRanges(flag, value string) (ranges []netip.Prefix, err error) {
	for part := range strings.FieldsFuncSeq(value, func(r rune) bool { return r == ',' || r == ' ' }) {
		prefix, err := netip.ParsePrefix(part)
		if err != nil {
			return nil, fmt.Errorf("--%s: %q is not a range such as 10.244.0.0/16", flag, part)
		}
		ranges = append(ranges, prefix.Masked())
	}
	if len(ranges) > 2 || len(ranges) == 2 && ranges[0].Addr().Is4() == ranges[1].Addr().Is4() {
		return nil, fmt.Errorf("--%s takes at most one range of each family", flag)
	}
	return ranges, nil
}

func (o *options) readRanges() (err error) {
	if o.config.ServiceRanges, err = parseRanges("service-cluster-ip-range", o.serviceCIDRs); err != nil || !o.allocateCIDRs {
		return err
	}
	ranges, err := parseRanges("cluster-cidr", o.clusterCIDRs)
	switch {
	case err != nil:
		return err
	case len(ranges) == 0:
		return errors.New("--allocate-node-cidrs needs --cluster-cidr")
	case len(ranges) == 2 && o.maskSize != 0:
		return errors.New("--node-cidr-mask-size cannot serve two families: use --node-cidr-mask-size-ipv4 and --node-cidr-mask-size-ipv6")
	}
	for _, prefix := range ranges {
		bits := cmp.Or(o.maskSize, o.maskSize6)
		if prefix.Addr().Is4() {
			bits = cmp.Or(o.maskSize, o.maskSize4)
		}
		if bits < prefix.Bits() || bits > prefix.Addr().BitLen() {
			return fmt.Errorf("--cluster-cidr %s cannot be cut into ranges of /%d: see --node-cidr-mask-size", prefix, bits)
		}
		o.config.PodPools = append(o.config.PodPools, nodeipam.Pool{Range: prefix, NodeBits: bits})
	}
	return nil
}

func (o *options) readRootCA(restConfig *rest.Config) (err error) {
	file := cmp.Or(o.rootCAFile, restConfig.CAFile)
	if file == "" {
		o.config.RootCA = restConfig.CAData
		return nil
	}
	if o.config.RootCA, err = configfile.ReadText(file); err != nil {
		return fmt.Errorf("--root-ca-file: %w", err)
	}
	if _, err := certutil.ParseCertsPEM(o.config.RootCA); err != nil {
		return fmt.Errorf("--root-ca-file: %s: %w", file, err)
	}
	if strings.Contains(string(o.config.RootCA), "PRIVATE KEY-----") {
		return fmt.Errorf("--root-ca-file: %s holds a private key, which every pod would get", file)
	}
	return nil
}

func (o *options) readTokenKey() error {
	if o.tokenKeyFile == "" {
		return nil
	}
	text, err := configfile.ReadText(o.tokenKeyFile)
	if err != nil {
		return fmt.Errorf("--service-account-private-key-file: %w", err)
	}
	o.config.DigestKey = text
	key, err := keyutil.ParsePrivateKeyPEM(text)
	if signer, ok := key.(crypto.Signer); ok {
		o.config.TokenSigner, err = serviceaccount.NewSigner(signer)
	} else if err == nil {
		err = errors.New("this key cannot sign")
	}
	if err != nil {
		return fmt.Errorf("--service-account-private-key-file: %s: %w", o.tokenKeyFile, err)
	}
	return nil
}

func (o *options) readSigners() error {
	o.config.Authorities = map[string]csr.Authority{}
	for name, files := range o.signers {
		if files.cert+files.key == "" {
			files = &o.anySigner
		} else if o.anySigner.cert+o.anySigner.key != "" {
			return fmt.Errorf("--%s-cert-file and --cluster-signing-cert-file exclude each other", files.flag)
		}
		if files.cert+files.key == "" {
			continue
		}
		if files.cert == "" || files.key == "" {
			return fmt.Errorf("--%[1]s-cert-file and --%[1]s-key-file go together", files.flag)
		}
		pair, err := serve.Reload(func(pem [][]byte) (tls.Certificate, error) { return tls.X509KeyPair(pem[0], pem[1]) }, files.cert, files.key)
		if err != nil {
			return fmt.Errorf("--%s-cert-file: %w", files.flag, err)
		}
		o.config.Authorities[name] = func() (*x509.Certificate, crypto.Signer) {
			current := pair.Get()
			return current.Leaf, current.PrivateKey.(crypto.Signer)
		}
	}
	return nil
}
