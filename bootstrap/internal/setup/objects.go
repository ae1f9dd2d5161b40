package setup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	tokenutil "k8s.io/cluster-bootstrap/token/util"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/manifest"
	"kermo.dev/bootstrap/internal/pki"
	"kermo.dev/bootstrap/internal/retry"
	"kermo.dev/bootstrap/internal/token"
	"kermo.dev/staging/configfile"
	"kermo.dev/staging/kube"
)

const (
	certsSecret = "kubeadm-certs"
	certsTTL    = 2 * time.Hour
)

func (h *host) createSets(ctx context.Context, conn *kube.Conn, sets []string) error {
	for _, set := range sets {
		if err := h.createObjects(ctx, conn, set); err != nil {
			return err
		}
	}
	return nil
}

// createObjects creates those of a set that are missing. Those that exist may have been edited, and stay as they are.
func (h *host) createObjects(ctx context.Context, conn *kube.Conn, set string) error {
	authority, err := os.ReadFile(h.store().Path(pki.ClusterCA + ".crt"))
	if err != nil {
		return err
	}
	text, err := manifest.Objects(set, h.settings, authority)
	if err != nil {
		return err
	}
	if h.DryRun {
		fmt.Fprintf(h.out, "---\n# would create the %s objects\n%s", set, text)
		return nil
	}
	h.say("objects", "creating %s", set)
	documents, err := configfile.Parse(set, text)
	if err != nil {
		return err
	}
	for _, document := range documents {
		var object unstructured.Unstructured
		if err := object.UnmarshalJSON(document.JSON); err != nil {
			return err
		}
		resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
		err := h.call(ctx, func(ctx context.Context) error {
			client := kube.At[unstructured.Unstructured](conn, resource).In(object.GetNamespace())
			// Asking first, because a Service that exists is refused for its address, not for its name.
			if _, err := client.Get(ctx, object.GetName()); !apierrors.IsNotFound(err) {
				return err
			}
			_, err := client.Create(ctx, &object)
			return err
		})
		if err != nil {
			return fmt.Errorf("creating the %s %s: %w", object.GetKind(), object.GetName(), err)
		}
	}
	return nil
}

// call repeats a request while the fault may be that of an apiserver that is still settling.
func (h *host) call(ctx context.Context, request func(context.Context) error) error {
	return retry.Until(ctx, h.Timeouts.API.Duration, func(ctx context.Context) error {
		err := request(ctx)
		if apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) {
			return retry.Final(err)
		}
		return err
	})
}

func putSecret(ctx context.Context, conn *kube.Conn, secret *corev1.Secret) (*corev1.Secret, error) {
	secrets := kube.For[corev1.Secret](conn)
	created, err := secrets.Create(ctx, secret)
	if apierrors.IsAlreadyExists(err) {
		return secrets.Update(ctx, secret)
	}
	return created, err
}

// UploadCerts leaves the cluster's authorities in a Secret, encrypted with the key. The Secret
// belongs to a token that opens nothing, and is collected when that expires.
func UploadCerts(ctx context.Context, conn *kube.Conn, store pki.Store, key string) error {
	sealed, err := store.Seal(key)
	if err != nil {
		return err
	}
	timer, err := tokenutil.GenerateBootstrapToken()
	if err != nil {
		return err
	}
	owner, err := putSecret(ctx, conn, token.Secret(config.Token{
		Token: timer, TTL: &metav1.Duration{Duration: certsTTL}, Description: "the uploaded certificates expire with this token",
	}, store.Now))
	if err != nil {
		return err
	}
	_, err = putSecret(ctx, conn, &corev1.Secret{Data: sealed, ObjectMeta: metav1.ObjectMeta{
		Name: certsSecret, Namespace: metav1.NamespaceSystem,
		OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind("Secret"))},
	}})
	return err
}

// FetchCluster lays the cluster's stored settings over the given ones.
func FetchCluster(ctx context.Context, conn *kube.Conn, settings *config.Settings) (warnings []error, err error) {
	stored, err := kube.For[corev1.ConfigMap](conn).In(metav1.NamespaceSystem).Get(ctx, "kubeadm-config")
	if err != nil {
		return nil, fmt.Errorf("reading the cluster's settings: %w", err)
	}
	if warnings, err = settings.LoadStored(stored.Data); err != nil {
		return nil, err
	}
	return warnings, settings.Cluster.Validate()
}

// APIServers lists those behind the kubernetes Service. Nodes may read its Endpoints, but not its EndpointSlice.
func APIServers(ctx context.Context, conn *kube.Conn) (servers []config.Endpoint, err error) {
	listed, err := kube.For[corev1.Endpoints](conn).In(metav1.NamespaceDefault).Get(ctx, "kubernetes") //nolint:staticcheck // see above
	if err != nil {
		return nil, fmt.Errorf("listing the apiservers: %w", err)
	}
	for _, subset := range listed.Subsets {
		for _, address := range subset.Addresses {
			servers = append(servers, config.Endpoint{AdvertiseAddress: address.IP, BindPort: subset.Ports[0].Port})
		}
	}
	if len(servers) == 0 {
		return nil, errors.New("the kubernetes Service lists no apiserver")
	}
	return servers, nil
}
