package cli

import (
	"context"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"

	"kermo.dev/staging/configfile"
	"kermo.dev/staging/kube"
	"kermo.dev/staging/revocation"
)

// An entry stays listed this long after its certificate has expired, for a clock that is behind.
const keepExpired = 30 * 24 * time.Hour

const revocationLimits = "only Kermo's apiservers and kubelets refuse a revoked certificate; upstream's daemons still accept it. " +
	"After restoring an etcd snapshot from before now, revoke it again"

func revokeCommand() *cobra.Command {
	var source clusterSource
	cmd := &cobra.Command{
		Use:   "revoke FILE.crt",
		Short: "Make the cluster refuse a client certificate, given in PEM or in a kubeconfig",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			cert, err := readCertificate(args[0])
			if err != nil {
				return err
			}
			if err := checkRevocable(cert, source.kubeconfig); err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			conn, err := source.connect()
			if err != nil {
				return err
			}
			ctx, cancel := apiContext(cmd)
			defer cancel()
			if err := revoke(ctx, conn, cert); err != nil {
				return fmt.Errorf("recording the revocation: %w", err)
			}
			fmt.Fprintf(cmd.OutOrStdout(), "revoked the certificate of %s, serial %x, issued by %s\n", cert.Subject, cert.SerialNumber, cert.Issuer)
			warn(cmd, errors.New(revocationLimits))
			return nil
		},
	}
	source.addKubeconfigFlag(cmd.Flags())
	return cmd
}

// readCertificate returns the first certificate of a PEM file, or that of a kubeconfig's current user.
func readCertificate(path string) (*x509.Certificate, error) {
	pem, err := configfile.ReadText(path)
	if err != nil {
		return nil, err
	}
	if kubeconfig, err := kube.ReadKubeconfig(path); err == nil {
		if pem, err = clientCertificateOf(kubeconfig); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	certs, err := certutil.ParseCertsPEM(pem)
	if err != nil {
		return nil, fmt.Errorf("%s is neither a PEM certificate nor a kubeconfig with one: %w", path, err)
	}
	return certs[0], nil
}

func clientCertificateOf(kubeconfig *clientcmdapi.Config) ([]byte, error) {
	var user *clientcmdapi.AuthInfo
	if current := kubeconfig.Contexts[kubeconfig.CurrentContext]; current != nil {
		user = kubeconfig.AuthInfos[current.AuthInfo]
	}
	switch {
	case user != nil && len(user.ClientCertificateData) > 0:
		return user.ClientCertificateData, nil
	case user != nil && user.ClientCertificate != "":
		return configfile.ReadText(user.ClientCertificate)
	}
	return nil, errors.New("its current context has no client certificate")
}

// checkRevocable refuses what could leave nobody able to undo it.
func checkRevocable(cert *x509.Certificate, kubeconfig string) error {
	if cert.IsCA {
		return errors.New("this is a certificate authority; to stop trusting it, take it out of --client-ca-file")
	}
	if own, err := readCertificate(kubeconfig); err == nil && revocation.Key(own) == revocation.Key(cert) {
		return errors.New("this is the certificate that --kubeconfig uses; revoke it with another administrator's kubeconfig")
	}
	return nil
}

func revoke(ctx context.Context, conn *kube.Conn, cert *x509.Certificate) error {
	entry, err := json.Marshal(revocation.Entry{
		Issuer: cert.Issuer.String(), Serial: fmt.Sprintf("%x", cert.SerialNumber), Subject: cert.Subject.String(),
		NotAfter: cert.NotAfter, RevokedAt: time.Now().UTC().Truncate(time.Second),
	})
	if err != nil {
		return err
	}
	client := kube.For[corev1.ConfigMap](conn).In(revocation.Namespace)
	for {
		list, err := client.Get(ctx, revocation.ConfigMap)
		if apierrors.IsNotFound(err) {
			list = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: revocation.Namespace, Name: revocation.ConfigMap}}
		} else if err != nil {
			return err
		}
		entries := map[string]string{revocation.Key(cert): string(entry)}
		maps.DeleteFunc(list.Data, longExpired)
		maps.Copy(entries, list.Data) // revoking twice keeps the first entry
		if list.Data = entries; list.UID == "" {
			_, err = client.Create(ctx, list)
		} else {
			_, err = client.Update(ctx, list)
		}
		if !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) {
			return err
		}
	}
}

func longExpired(_, value string) bool {
	var entry revocation.Entry
	return json.Unmarshal([]byte(value), &entry) == nil && !entry.NotAfter.IsZero() && time.Since(entry.NotAfter) > keepExpired
}
