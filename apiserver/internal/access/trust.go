package access

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/apiserver/internal/rest"
)

const trustConfigMap = "extension-apiserver-authentication"

// publishTrust adds whom this apiserver believes to the ConfigMap that the other daemons read. What
// other apiservers have put there stays, so that they can be reconfigured one at a time.
func publishTrust(ctx context.Context, reg *rest.Registry, trust map[string]string) error {
	client := rest.ClientFor[corev1.ConfigMap](reg)
	merge := func(published *corev1.ConfigMap) (err error) {
		if published.Data == nil {
			published.Data = map[string]string{}
		}
		for key, value := range trust {
			combine := combineLists
			if strings.HasSuffix(key, "ca-file") {
				combine = combineBundles
			}
			if published.Data[key], err = combine(published.Data[key], value); err != nil {
				return err
			}
		}
		return nil
	}
	_, err := client.Update(ctx, metav1.NamespaceSystem, trustConfigMap, rest.WriteOptions{}, merge)
	if !apierrors.IsNotFound(err) {
		return err
	}
	fresh := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceSystem, Name: trustConfigMap}}
	if err := merge(fresh); err != nil {
		return err
	}
	_, err = client.Create(ctx, fresh, rest.WriteOptions{})
	return err
}

// The combiners treat a value that does not parse as empty, which repairs it.

func combineLists(published, ours string) (string, error) {
	all := []string{}
	for _, encoded := range []string{published, ours} {
		var list []string
		_ = json.Unmarshal([]byte(encoded), &list)
		for _, item := range list {
			if !slices.Contains(all, item) {
				all = append(all, item)
			}
		}
	}
	encoded, err := json.Marshal(all)
	return string(encoded), err
}

func combineBundles(published, ours string) (string, error) {
	var all []*x509.Certificate
	for _, bundle := range []string{published, ours} {
		certs, _ := certutil.ParseCertsPEM([]byte(bundle))
		for _, cert := range certs {
			if time.Now().Before(cert.NotAfter) && !slices.ContainsFunc(all, cert.Equal) {
				all = append(all, cert)
			}
		}
	}
	encoded, err := certutil.EncodeCertificates(all...)
	return string(encoded), err
}
