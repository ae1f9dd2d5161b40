package pki

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"kermo.dev/bootstrap/internal/files"
)

// NewCertificateKey returns a key for Seal.
func NewCertificateKey() string {
	key := make([]byte, 32)
	rand.Read(key)
	return hex.EncodeToString(key)
}

// shared maps the entries of the kubeadm-certs Secret to the files that all control-plane nodes have in common.
func (s Store) shared() map[string]string {
	paths := map[string]string{"sa.key": s.Path("sa.key"), "sa.pub": s.Path("sa.pub")}
	for _, authority := range s.Authorities() {
		for _, file := range []string{authority + ".crt", authority + ".key"} {
			paths[strings.ReplaceAll(file, "/", "-")] = s.Path(file)
		}
	}
	if etcd := s.Cluster.Etcd.External; etcd != nil {
		for entry, path := range map[string]string{"external-etcd-ca.crt": etcd.CAFile, "external-etcd.crt": etcd.CertFile, "external-etcd.key": etcd.KeyFile} {
			if path != "" {
				paths[entry] = s.Root.Path(path)
			}
		}
	}
	return paths
}

// SharedPaths lists the files that all control-plane nodes have in common.
func (s Store) SharedPaths() []string { return slices.Sorted(maps.Values(s.shared())) }

// The format is kubeadm's: AES-GCM, with the nonce in front.
func sealer(certificateKey string) (cipher.AEAD, error) {
	key, err := hex.DecodeString(certificateKey)
	if err != nil {
		return nil, fmt.Errorf("the certificate key is not hexadecimal: %w", err)
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, fmt.Errorf("the certificate key: %w", err)
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// Seal encrypts the shared files, for other control-plane nodes to fetch through the API.
func (s Store) Seal(certificateKey string) (map[string][]byte, error) {
	aead, err := sealer(certificateKey)
	if err != nil {
		return nil, err
	}
	sealed := map[string][]byte{}
	for entry, path := range s.shared() {
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		sealed[entry] = aead.Seal(nil, nil, data, nil)
	}
	return sealed, nil
}

// Unseal writes the shared files. It writes none if one is here already with other content.
func (s Store) Unseal(sealed map[string][]byte, certificateKey string) error {
	aead, err := sealer(certificateKey)
	if err != nil {
		return err
	}
	opened := map[string][]byte{}
	for entry, path := range s.shared() {
		data, err := aead.Open(nil, nil, sealed[entry], nil)
		if err != nil {
			return fmt.Errorf("--certificate-key does not open the uploaded %s: it must be the key of the latest upload", entry)
		}
		if old, err := os.ReadFile(path); err == nil && !bytes.Equal(old, data) {
			return fmt.Errorf("%s differs from the cluster's: run `kermoadm reset` if this host belonged to another", path)
		}
		opened[path] = data
	}
	for path, data := range opened {
		if err := files.Write(path, data, 0o600); err != nil {
			return err
		}
	}
	return nil
}

// RequireShared fails unless the files that Unseal would write are here.
func (s Store) RequireShared() error {
	for _, path := range s.shared() {
		if !files.Exists(path) {
			return fmt.Errorf("%s is missing: pass the --certificate-key that `kermoadm init phase upload-certs` prints on a control-plane node, or copy the file from one", path)
		}
	}
	return nil
}
