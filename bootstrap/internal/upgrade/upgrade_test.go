package upgrade

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func says(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
		t.Errorf("the error is %v, want %q", err, want)
	}
}

func TestSkewFollowsThePolicy(t *testing.T) {
	running := levels{
		apiservers: map[string]string{"a": "v1.34.3+kermo.0.1.0", "b": "v1.35.0"},
		kubelets:   map[string]string{"w1": "v1.32.1", "w2": "v1.34.3"},
		etcd:       map[string]string{"cp1": "3.6.4"},
	}
	for _, test := range [][3]string{
		{"apiserver", "v1.35.1", ""}, {"apiserver", "v1.34.0", ""}, {"apiserver", "v1.36.0", "the apiserver at a"}, {"apiserver", "v1.33.0", "the apiserver at b"},
		{"scheduler", "v1.34.9", ""}, {"scheduler", "v1.35.0", "the apiserver at a"}, {"controller-manager", "v1.33.0", "the apiserver at b"},
		{"kubelet", "v1.32.0", ""}, {"kubelet", "v1.31.0", "the apiserver at b"}, {"proxy", "v1.35.0", "the apiserver at a"}, {"kubelet", "v2.34.0", "major"},
		{"etcd", "3.7.4", ""}, {"etcd", "3.8.0", "the member cp1"}, {"etcd", "3.5.9", "the member cp1"}, {"containerd", "9.0.0", ""},
	} {
		says(t, running.allow(test[0], test[1]), test[2])
	}
	says(t, running.sameMinor(), "the apiserver at b runs v1.35.0")
	running.kubelets["w1"] = "v1.31.0"
	says(t, running.allow("apiserver", "v1.35.0"), "the kubelet of w1")
}

func manifestFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "pod.yaml")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestOnlyTheImageOfAnEditedManifestChanges(t *testing.T) {
	for _, text := range []string{
		"# was image: a/b:1\nspec:\n  containers:\n  - image: OLD # mine\n    command: [b, --v=4, --from=a/b:1]\n    resources: {limits: {memory: 1000Mi}}\n" +
			"    volumeMounts: [{name: audit, mountPath: /audit}]\n    newerThanUs: true\n  volumes: [{name: audit, hostPath: {path: /audit}}]\n",
		"spec:\n  containers:\n  - image: 'OLD'\n  - image: a/b:12\n",
		"spec:\n  initContainers:\n  - image: a/b:1\n  containers:\n  - image: OLD\n  - image: a/b:1\n",
		"spec:\n  initContainers:\n  - image: a/b:1\n  containers:\n  - image:\n      OLD\n",
		`{"spec": {"containers": [{"image":"OLD","name": "b"}, {"image":"a/b:1","name": "sidecar"}]}}`,
	} {
		_, got, err := edited(manifestFile(t, strings.Replace(text, "OLD", "a/b:1", 1)), "c/d:2")
		if err != nil || string(got) != strings.Replace(text, "OLD", "c/d:2", 1) {
			t.Errorf("%q became %q (error %v)", text, got, err)
		}
	}
}

func TestAnEditThatConflictsStopsTheUpgradeAndIsShown(t *testing.T) {
	for text, complaint := range map[string]string{
		"spec:\n  containers:\n  - image: &shared a/b:1\n  - image: *shared\n": "pod.yaml:3: spec.containers[0].image: kermoadm cannot change this and nothing else",
		`{"spec": {"containers": [{"image": "a\/b:1"}]}}`:                      "pod.yaml:1: spec.containers[0].image: kermoadm cannot change this and nothing else; write it as `image: a/b:1`",
		"spec:\n  containers:\n  - image: a/b:1\n    command: --v=4\n":         "pod.yaml:4: spec.containers[0].command: found string",
		"spec:\n  containers: []\n":                                            "pod.yaml has no container",
	} {
		_, _, err := edited(manifestFile(t, text), "c/d:2")
		says(t, err, complaint)
	}
}

// tape is a part that notes what is asked of it.
type tape struct {
	installed, offered string
	installs           []string
	gate               func(version string) error
}

func (p *tape) versions(context.Context) (string, string, error) { return p.installed, p.offered, nil }
func (p *tape) keep(context.Context, string, string) error       { return nil }
func (p *tape) await(_ context.Context, version string) error    { return p.gate(version) }
func (p *tape) install(_ context.Context, version string) error {
	p.installed, p.installs = version, append(p.installs, version)
	return nil
}

func TestTheWayBackSurvivesInterruptionsAndFailures(t *testing.T) {
	p := &tape{installed: "1", offered: "2"}
	c := component{name: "x", part: p, journal: journal(t.TempDir())}
	upgrade := func(gate func(interrupt func(), version string) error) error {
		ctx, interrupt := context.WithCancel(t.Context())
		defer interrupt()
		p.gate = func(version string) error { return gate(interrupt, version) }
		due, _, err := c.next(ctx)
		if err != nil || due == nil {
			t.Fatalf("no change is due (error %v)", err)
		}
		return c.apply(ctx, due, t.Logf)
	}
	wayBack := func(want, wantEntry string) {
		t.Helper()
		if last, entry, err := c.journal.last(); err != nil || last.From != want || entry != wantEntry {
			t.Errorf("%s is %+v (error %v), want %s to lead back to %s", entry, last, err, wantEntry, want)
		}
	}
	says(t, upgrade(func(interrupt func(), _ string) error { interrupt(); return context.Canceled }), "interrupted")
	wayBack("1", pending)
	says(t, upgrade(func(func(), string) error { return nil }), "")
	wayBack("1", done)
	p.offered = "3"
	says(t, upgrade(func(_ func(), version string) error { return map[string]error{"3": errors.New("broken")}[version] }), "rolled back to 2")
	wayBack("1", done)
	says(t, upgrade(func(func(), string) error { return errors.New("broken") }), "nor did it when put back")
	wayBack("2", pending)
	if want := []string{"2", "2", "3", "2", "3", "2"}; !slices.Equal(p.installs, want) {
		t.Errorf("installed %v, want %v", p.installs, want)
	}
}

func TestEachDaemonMindsItsOwnFeatures(t *testing.T) {
	pod := corev1.PodSpec{ResourceClaims: make([]corev1.PodResourceClaim, 1), Volumes: []corev1.Volume{
		{VolumeSource: corev1.VolumeSource{NFS: &corev1.NFSVolumeSource{}}}, {VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{}}},
	}}
	for daemon, want := range map[string][]string{"scheduler": {"resourceClaims"}, "kubelet": {"resourceClaims", "a volume of the kind nfs"}} {
		if got := unsupported(pod, daemon); !slices.Equal(got, want) {
			t.Errorf("the %s lacks %v, want %v", daemon, got, want)
		}
	}
}

func TestARescuePutsAllBackBeforeItWaitsAndSparesEtcdsData(t *testing.T) {
	h := &Host{out: io.Discard, node: "cp1"}
	parts := []*tape{{installed: "1"}, {installed: "1"}}
	vital := []component{{name: "kubelet", part: parts[0], journal: journal(t.TempDir())}, {name: "etcd", part: parts[1], journal: journal(t.TempDir())}}
	upgrade := func(etcd string) {
		for i, c := range vital {
			parts[i].gate = func(string) error { return nil }
			says(t, c.apply(t.Context(), &change{From: "1", To: "2", Level: "3.7.4", ToLevel: etcd, Snapshot: "before.db"}, t.Logf), "")
			parts[i].gate = func(string) error {
				if parts[0].installed != "1" || parts[1].installed != "1" {
					return errors.New("the other is still broken")
				}
				return nil
			}
		}
	}
	upgrade("3.8.0")
	says(t, h.rescue(t.Context(), vital), "restore before.db instead")
	if parts[0].installed != "2" || parts[1].installed != "2" {
		t.Errorf("a refused rescue installed %v and %v", parts[0].installs, parts[1].installs)
	}
	upgrade("3.7.5")
	says(t, h.rescue(t.Context(), vital), "")
	for _, c := range vital {
		if last, _, err := c.journal.last(); last != nil || err != nil {
			t.Errorf("%s still has %+v to undo (error %v)", c.name, last, err)
		}
	}
}
