package setup

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/bootstrap/internal/layout"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/staging/kube"
)

var apiServices = schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"}

// addMetricsServer verifies TLS both ways. Its certificate has an authority of its own, whose key is thrown away:
// so the certificate is good for nothing else, and may last as long as the cluster's CA does.
func (h *host) addMetricsServer(ctx context.Context) error {
	conn, err := kube.Connect(layout.AdminKubeconfig, "")
	if err != nil {
		return err
	}
	const name = "metrics-server-tls"
	secrets := kube.For[corev1.Secret](conn).In(metav1.NamespaceSystem)
	var secret *corev1.Secret
	err = h.call(ctx, func(ctx context.Context) (err error) {
		if secret, err = secrets.Get(ctx, name); !apierrors.IsNotFound(err) {
			return err
		}
		chain, key, err := certutil.GenerateSelfSignedCertKeyWithOptions(certutil.SelfSignedCertKeyOptions{
			Host: "metrics-server.kube-system.svc", MaxAge: h.settings.Cluster.CAValidity.Duration,
		})
		if err != nil {
			return err
		}
		secret, err = secrets.Create(ctx, &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: metav1.NamespaceSystem},
			Type:       corev1.SecretTypeTLS, Data: map[string][]byte{corev1.TLSCertKey: chain, corev1.TLSPrivateKeyKey: key},
		})
		return err
	})
	if err != nil {
		return fmt.Errorf("creating the Secret %s: %w", name, err)
	}
	if err := h.createObjects(ctx, conn, manifest.MetricsServer); err != nil {
		return err
	}
	trust, err := json.Marshal(map[string]map[string][]byte{"spec": {"caBundle": secret.Data[corev1.TLSCertKey]}})
	if err != nil {
		return err
	}
	return h.call(ctx, func(ctx context.Context) error {
		_, err := kube.At[unstructured.Unstructured](conn, apiServices).Patch(ctx, "v1beta1.metrics.k8s.io", types.MergePatchType, trust)
		return err
	})
}
