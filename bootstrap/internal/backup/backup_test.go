package backup

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"
	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"kermo.dev/bootstrap/internal/config"
	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/manifest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func saying(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want an error with %q", err, want)
	}
}

func newKeys(t *testing.T) ([]age.Recipient, []age.Identity) {
	path := filepath.Join(t.TempDir(), "key")
	public, err := NewKey(path)
	must(t, err)
	_, err = NewKey(path)
	saying(t, err, "exists")
	_, err = Recipients(nil, []string{path})
	saying(t, err, "holds a private key")

	// Keys come back from other machines, and from their editors.
	text, err := os.ReadFile(path)
	must(t, err)
	must(t, os.WriteFile(path, []byte("\uFEFF"+strings.ReplaceAll(string(text), "\n", "\r\n")), 0o600))
	identities, err := readIdentities(path)
	must(t, err)
	recipients, err := Recipients([]string{public + "\n"}, nil)
	must(t, err)
	return recipients, identities
}

func TestOnlyAWholeBackupOpensAndOnlyWithItsKey(t *testing.T) {
	recipients, identities := newKeys(t)
	dir := t.TempDir()
	path, snapshot, data := filepath.Join(dir, "backup"), filepath.Join(dir, "snapshot"), bytes.Repeat([]byte("/registry/"), 20_000)
	must(t, os.WriteFile(snapshot, data, 0o600))
	must(t, os.WriteFile(filepath.Join(dir, ".backup.partial"), []byte("of a run that was killed"), 0o644))
	want := &contents{Description{Format: format, Node: "cp1"}, []byte("settings"), []file{{"/etc/kubernetes/pki/ca.key", 0o600, []byte("key")}}}
	must(t, want.write(path, snapshot, recipients))
	var opened bytes.Buffer
	got, err := read(path, identities, &opened)
	must(t, err)
	if diff := cmp.Diff(want, got, cmp.AllowUnexported(contents{}, file{})); diff != "" || !bytes.Equal(opened.Bytes(), data) {
		t.Errorf("the snapshot has %d bytes of %d, and the rest differs by:\n%s", opened.Len(), len(data), diff)
	}
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 || files.Exists(filepath.Join(dir, ".backup.partial")) {
		t.Errorf("the backup is %v, %v, or its draft is left", info, err)
	}
	_, others := newKeys(t)
	_, err = read(path, others, io.Discard)
	saying(t, err, "was not encrypted to the key")

	good, err := os.ReadFile(path)
	must(t, err)
	for at := len(good) - 1; at > 150; at -= 4999 {
		flipped := bytes.Clone(good)
		flipped[at] ^= 1
		for _, bad := range [][]byte{flipped, good[:at]} {
			must(t, os.WriteFile(path, bad, 0o600))
			_, err = read(path, identities, io.Discard)
			saying(t, err, "damaged")
		}
	}

	for complaint, odd := range map[string]*contents{
		"has the format 2": {Description: Description{Format: 2}},
		"is unknown":       {Description: Description{Format: format}, files: []file{{path: "/etc/../root/x"}}},
	} {
		must(t, odd.write(path, snapshot, recipients))
		_, err = read(path, identities, io.Discard)
		saying(t, err, complaint)
	}
}

func TestEditsOfAManifestAndTheFilesThatTheyNameAreKept(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"admission.yaml": "path: /policy/hook.conf\n", "hook.conf": `{"client-key":"/policy/hook.key","back":"/policy/admission.yaml"}`,
		"hook.key": "", "audit.log": "", "unnamed": "",
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	stored := config.Daemon{ExtraArgs: []config.Arg{{Name: "v", Value: "1"}}}
	plane := manifest.ControlPlane{Cluster: config.Default().Cluster, Node: "cp1", Endpoint: config.Endpoint{AdvertiseAddress: "192.0.2.1", BindPort: 6443}}
	plane.Cluster.APIServer.Daemon = stored
	generated, live := plane.Daemons()[0], plane.Daemons()[0]
	container := &live.Spec.Containers[0]
	container.Command[len(container.Command)-1] = "-v=2"
	container.Args = []string{
		"--admission-control-config-file", "/policy/admission.yaml", "--audit-log-path=/policy/audit.log", "--profiling",
		"--bind-address=192.0.2.1", "--oidc-issuer-url=https://192.0.2.10:443",
	}
	container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: "policy", MountPath: "/policy/"})
	live.Spec.Volumes = append(live.Spec.Volumes, corev1.Volume{Name: "policy", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: dir}}})

	got := withEdits(stored, live, generated, "192.0.2.1")
	if diff := cmp.Diff(config.Daemon{
		ExtraArgs: []config.Arg{
			{Name: "v", Value: "2"}, {Name: "admission-control-config-file", Value: "/policy/admission.yaml"}, {Name: "audit-log-path", Value: "/policy/audit.log"},
			{Name: "profiling", Value: "true"}, {Name: "oidc-issuer-url", Value: "https://192.0.2.10:443"},
		},
		ExtraVolumes: []config.Volume{{Name: "policy", HostPath: dir, MountPath: "/policy"}},
	}, got); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
	if diff := cmp.Diff([]string{dir + "/admission.yaml", dir + "/hook.conf", dir + "/hook.key"}, filesNamed(live, got.ExtraArgs)); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}
