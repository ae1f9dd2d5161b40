// Package discovery is how a joining node comes to trust a cluster, knowing only an address, a
// token and a hash of the cluster's CA. The token is not sent before the server has proved itself.
package discovery

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"
	tokenapi "k8s.io/cluster-bootstrap/token/api"
	"k8s.io/cluster-bootstrap/token/jws"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/staging/kube"
)

// Cluster is what the node learned.
type Cluster struct {
	Server    string
	Authority []byte // PEM
}

// Discover fetches the public cluster-info and checks it: first its signature and the pins, and
// then, over TLS that the pinned authority vouches for, that it came from that cluster.
func Discover(ctx context.Context, settings config.Discovery, timeout time.Duration) (found Cluster, err error) {
	asked := settings.BootstrapToken
	server := "https://" + asked.APIServerEndpoint
	err = retry.Until(ctx, timeout, func(ctx context.Context) error {
		claimed, err := fetch(ctx, server, rest.TLSClientConfig{Insecure: true})
		if err != nil {
			return err
		}
		var pinned []byte
		if found, pinned, err = verify(claimed, asked.Token, asked.CACertHashes); err != nil {
			return err
		}
		confirmed, err := fetch(ctx, server, rest.TLSClientConfig{CAData: pinned})
		if err != nil {
			return err
		}
		if confirmed[tokenapi.KubeConfigKey] != claimed[tokenapi.KubeConfigKey] {
			return errors.New("cluster-info changed once the connection was verified")
		}
		return nil
	})
	if err != nil {
		return Cluster{}, fmt.Errorf("discovering the cluster at %s: %w", server, err)
	}
	return found, nil
}

func fetch(ctx context.Context, server string, tls rest.TLSClientConfig) (map[string]string, error) {
	conn, err := kube.NewConn(&rest.Config{Host: server, TLSClientConfig: tls})
	if err != nil {
		return nil, err
	}
	defer conn.Reconnect()
	info, err := kube.For[corev1.ConfigMap](conn).In(metav1.NamespacePublic).Get(ctx, tokenapi.ConfigMapClusterInfo)
	if err != nil {
		return nil, err
	}
	return info.Data, nil
}

// verify also returns those of the cluster's authorities that are pinned. Only they may vouch for
// the server: someone with the token could sign a bundle of the real CA and their own.
func verify(info map[string]string, token string, pins []string) (found Cluster, pinned []byte, err error) {
	id, secret, _ := strings.Cut(token, ".")
	signature, signed := info[tokenapi.JWSSignatureKeyPrefix+id]
	if !signed {
		return found, nil, fmt.Errorf("the cluster knows no token %s; if it expired, run `kermoadm token create --print-join-command` on a control-plane node", id)
	}
	if !jws.DetachedTokenIsValid(signature, info[tokenapi.KubeConfigKey], id, secret) {
		return found, nil, retry.Final(fmt.Errorf("cluster-info was not signed with this token: check the part after %q", id+"."))
	}
	kubeconfig, err := clientcmd.Load([]byte(info[tokenapi.KubeConfigKey]))
	if err != nil || len(kubeconfig.Clusters) != 1 {
		return found, nil, retry.Final(errors.New("cluster-info does not describe exactly one cluster"))
	}
	for _, cluster := range kubeconfig.Clusters {
		found = Cluster{Server: cluster.Server, Authority: cluster.CertificateAuthorityData}
	}
	authorities, err := certutil.ParseCertsPEM(found.Authority)
	if err != nil {
		return found, nil, retry.Final(fmt.Errorf("the CA in cluster-info: %w", err))
	}
	offered := pki.Pin(authorities[0])
	authorities = slices.DeleteFunc(authorities, func(authority *x509.Certificate) bool {
		return len(pins) > 0 && !slices.ContainsFunc(pins, func(pin string) bool { return strings.EqualFold(pin, pki.Pin(authority)) })
	})
	if len(authorities) == 0 {
		return found, nil, retry.Final(fmt.Errorf("its CA is %s, which is not the one that --discovery-token-ca-cert-hash names", offered))
	}
	pinned, err = certutil.EncodeCertificates(authorities...)
	return found, pinned, err
}
