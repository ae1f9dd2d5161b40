package image

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/staging/configfile"
)

// login is a credential for the images whose host matches a pattern and whose path has a prefix.
type login struct {
	host, prefix string
	auth         *runtimeapi.AuthConfig
}

type keyring []login

// keyring gathers the pod's pull secrets, then the node's files. One that cannot be read is
// reported and left out, since the image may be public.
func (s *Store) keyring(ctx context.Context, pod *corev1.Pod) keyring {
	var k keyring
	for _, ref := range pod.Spec.ImagePullSecrets {
		secret, err := s.Objects.Secret(ctx, pod, pod.Namespace, ref.Name, false)
		if err == nil {
			if data, modern := secret.Data[corev1.DockerConfigJsonKey]; modern {
				err = k.add(data)
			} else if data, legacy := secret.Data[corev1.DockerConfigKey]; legacy {
				err = k.add(slices.Concat([]byte(`{"auths":`), data, []byte("}")))
			} else {
				err = fmt.Errorf("it has no key %s", corev1.DockerConfigJsonKey)
			}
		}
		if err != nil {
			s.Events.Pod(pod).Warn("FailedToRetrieveImagePullSecret", "Pulling without the secret %q: %v", ref.Name, err)
		}
	}
	for _, file := range s.DockerConfigs {
		data, err := configfile.ReadText(file)
		if err == nil {
			err = k.add(data)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			s.Log.Warn("pulling without the node's registry credentials", zap.String("file", file), zap.Error(err))
		}
	}
	return k
}

// add takes all of a configuration's credentials, or none.
func (k *keyring) add(dockerConfig []byte) error {
	var config struct {
		Auths map[string]struct{ Username, Password, Auth, IdentityToken, RegistryToken string }
	}
	if err := json.Unmarshal(dockerConfig, &config); err != nil {
		return fmt.Errorf("not a Docker configuration: %w", err)
	}
	var logins keyring
	for _, registry := range slices.Sorted(maps.Keys(config.Auths)) {
		entry := config.Auths[registry]
		if entry.Auth != "" {
			pair, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(entry.Auth), "="))
			var ok bool
			if entry.Username, entry.Password, ok = strings.Cut(string(pair), ":"); err != nil || !ok {
				return fmt.Errorf("the auth of %s is not the base64 of user:password", registry)
			}
		}
		host, prefix, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(registry, "https://"), "http://"), "/")
		if version, rest, _ := strings.Cut(prefix, "/"); version == "v1" || version == "v2" {
			prefix = rest
		}
		logins = append(logins, login{canonicalHost(host), strings.Trim(prefix, "/"), &runtimeapi.AuthConfig{
			Username: entry.Username, Password: entry.Password, IdentityToken: entry.IdentityToken, RegistryToken: entry.RegistryToken,
		}})
	}
	*k = append(*k, logins...)
	return nil
}

// lookUp returns the credentials that apply to an image, the most specific first.
func (k keyring) lookUp(image string) []*runtimeapi.AuthConfig {
	host, repository, nested := strings.Cut(image, "/")
	if !nested || !strings.ContainsAny(host, ".:") && host != "localhost" {
		host, repository = "docker.io", image
	}
	// A star stands for part of one label of the host's name.
	labels := strings.NewReplacer(".", "/", ":", "/:", "[", `\[`)
	matching := slices.DeleteFunc(slices.Clone(k), func(l login) bool {
		same, _ := path.Match(labels.Replace(l.host), strings.ReplaceAll(labels.Replace(canonicalHost(host)), `\`, ""))
		return !same || !strings.HasPrefix(repository, l.prefix)
	})
	slices.SortStableFunc(matching, func(a, b login) int { return cmp.Compare(len(b.prefix), len(a.prefix)) })
	var auths []*runtimeapi.AuthConfig
	for _, l := range matching {
		auths = append(auths, l.auth)
	}
	return auths
}

func canonicalHost(host string) string {
	if host == "index.docker.io" || host == "registry-1.docker.io" {
		return "docker.io"
	}
	return host
}
