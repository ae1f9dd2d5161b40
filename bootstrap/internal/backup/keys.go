package backup

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"filippo.io/age"

	"kermo.dev/staging/configfile"
)

// NewKey writes a private key, in age-keygen's format, and returns its public key.
func NewKey(path string) (string, error) {
	identity, err := age.GenerateX25519Identity()
	if err != nil {
		return "", err
	}
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("%s exists, and may be the only key to some backups: name another file", path)
	} else if err != nil {
		return "", err
	}
	_, err = fmt.Fprintf(out, "# public key: %s\n%s\n", identity.Recipient(), identity)
	if err = errors.Join(err, out.Sync(), out.Close()); err != nil {
		return "", errors.Join(err, os.Remove(path))
	}
	return identity.Recipient().String(), nil
}

// Recipients parses public keys, given as they are and in files.
func Recipients(keys, paths []string) (all []age.Recipient, err error) {
	add := func(source string, text []byte) error {
		if bytes.Contains(text, []byte("AGE-SECRET-KEY-")) {
			return fmt.Errorf("%s holds a private key, which should stay off this host: give its public key, which starts with age1", source)
		}
		found, err := age.ParseRecipients(bytes.NewReader(text))
		if all = append(all, found...); err != nil {
			return fmt.Errorf("%s: %w", source, err)
		}
		return nil
	}
	for _, key := range keys {
		if err := add("--recipient", []byte(strings.TrimSpace(key))); err != nil {
			return nil, err
		}
	}
	for _, path := range paths {
		text, err := configfile.ReadText(path)
		if err == nil {
			err = add(path, text)
		}
		if err != nil {
			return nil, err
		}
	}
	if len(all) == 0 {
		return nil, errors.New("a backup holds every key of the cluster, so it needs a --recipient to be encrypted to: `kermoadm backup keygen FILE` makes one")
	}
	return all, nil
}

func readIdentities(path string) ([]age.Identity, error) {
	if path == "" {
		return nil, errors.New("--identity must name the file with the backup's private key")
	}
	text, err := configfile.ReadText(path)
	if err != nil {
		return nil, fmt.Errorf("--identity: %w", err)
	}
	identities, err := age.ParseIdentities(bytes.NewReader(text))
	if err != nil {
		return nil, fmt.Errorf("%s holds no age private key: %w", path, err)
	}
	return identities, nil
}
