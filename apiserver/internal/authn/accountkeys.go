package authn

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"

	"github.com/go-jose/go-jose/v4"
	"k8s.io/client-go/util/keyutil"

	"kermo.dev/staging/configfile"
)

var (
	curveAlgorithms   = map[string]jose.SignatureAlgorithm{"P-256": jose.ES256, "P-384": jose.ES384, "P-521": jose.ES512}
	accountAlgorithms = []jose.SignatureAlgorithm{jose.RS256, jose.ES256, jose.ES384, jose.ES512}
)

// accountKeys sign and verify the tokens of service accounts.
type accountKeys struct {
	signer jose.Signer
	public []jose.JSONWebKey
}

func loadAccountKeys(signingFile string, verifyingFiles []string) (*accountKeys, error) {
	keys := new(accountKeys)
	for _, path := range verifyingFiles {
		pem, err := configfile.ReadText(path)
		if err != nil {
			return nil, err
		}
		if err := keys.addPublic(pem); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	pem, err := configfile.ReadText(signingFile)
	if err != nil {
		return nil, err
	}
	if err := keys.setSigner(pem); err != nil {
		return nil, fmt.Errorf("%s: %w", signingFile, err)
	}
	return keys, nil
}

func (k *accountKeys) addPublic(pem []byte) error {
	parsed, err := keyutil.ParsePublicKeysPEM(pem)
	if err != nil {
		return err
	}
	for _, key := range parsed {
		described, err := describeKey(key)
		if err != nil {
			return err
		}
		if !k.has(described.KeyID) {
			k.public = append(k.public, described)
		}
	}
	return nil
}

func (k *accountKeys) setSigner(pem []byte) error {
	parsed, err := keyutil.ParsePrivateKeyPEM(pem)
	if err != nil {
		return err
	}
	private, ok := parsed.(crypto.Signer)
	if !ok {
		return errors.New("this kind of key cannot sign")
	}
	key, err := describeKey(private.Public())
	if err != nil {
		return err
	}
	if !k.has(key.KeyID) {
		return errors.New("no --service-account-key-file holds the public half of this key, so its tokens would be refused")
	}
	key.Key = private
	k.signer, err = jose.NewSigner(jose.SigningKey{Algorithm: jose.SignatureAlgorithm(key.Algorithm), Key: key}, nil)
	return err
}

func (k *accountKeys) has(id string) bool {
	return slices.ContainsFunc(k.public, func(key jose.JSONWebKey) bool { return key.KeyID == id })
}

// describeKey derives the key's ID as upstream does, so that each accepts the other's tokens.
func describeKey(public crypto.PublicKey) (jose.JSONWebKey, error) {
	key := jose.JSONWebKey{Key: public, Use: "sig"}
	switch public := public.(type) {
	case *rsa.PublicKey:
		key.Algorithm = string(jose.RS256)
	case *ecdsa.PublicKey:
		key.Algorithm = string(curveAlgorithms[public.Params().Name])
	}
	if key.Algorithm == "" {
		return key, errors.New("the key must be RSA, or ECDSA on P-256, P-384 or P-521")
	}
	der, err := x509.MarshalPKIXPublicKey(public)
	sum := sha256.Sum256(der)
	key.KeyID = base64.RawURLEncoding.EncodeToString(sum[:])
	return key, err
}

// verify returns the payload of a token that one of the keys signed.
func (k *accountKeys) verify(token string) ([]byte, error) {
	if signed, err := jose.ParseSignedCompact(token, accountAlgorithms); err == nil {
		id := signed.Signatures[0].Header.KeyID
		for _, key := range k.public {
			if id != "" && id != key.KeyID {
				continue
			}
			if payload, err := signed.Verify(key.Key); err == nil {
				return payload, nil
			}
		}
	}
	return nil, errors.New("the service account token is signed by none of the keys in --service-account-key-file")
}
