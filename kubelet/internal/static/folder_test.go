package static

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"
)

const manifest = `apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
  - name: web
    image: demo:1
`

func newFolder(t *testing.T, files map[string]string) *Folder {
	f := &Folder{Path: t.TempDir(), LastGood: t.TempDir(), Node: "n1"}
	for name, content := range files {
		write(t, f, name, content)
	}
	return f
}

func write(t *testing.T, f *Folder, name, content string) {
	if err := os.WriteFile(filepath.Join(f.Path, name), []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
}

// read returns the pods' names and UIDs, and the problems without the folder's name.
func read(t *testing.T, f *Folder) (pods, problems string) {
	list, errs, err := f.Read()
	if err != nil {
		t.Fatal(err)
	}
	for _, pod := range list {
		pods += fmt.Sprintf("%s/%s %s", pod.Namespace, pod.Name, pod.UID)
	}
	return pods, strings.ReplaceAll(fmt.Sprint(errs), f.Path+"/", "")
}

// The UID must never change for this manifest: a new one would restart every static pod in an upgrade.
const web = "default/web-n1 057b102b676b4e454e0b282d89d50bf5"

func TestHoweverAManifestIsSavedItIsTheSamePod(t *testing.T) {
	wide, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+manifest)))
	for form, content := range map[string]string{
		"plain": manifest, "Windows": "\ufeff" + strings.ReplaceAll(manifest, "\n", "\r\n"), "UTF-16": string(wide),
		"comments": "# ours\n---\n" + manifest + "---\n",
		"JSON":     `{"kind": "Pod", "apiVersion": "v1", "spec": {"containers": [{"image": "demo:1", "name": "web"}]}, "metadata": {"name": "web"}}`,
	} {
		if pods, problems := read(t, newFolder(t, map[string]string{"web": content})); pods != web || problems != "[]" {
			t.Errorf("%s: got %s and %s", form, pods, problems)
		}
	}
}

func TestBrokenFileKeepsItsLastGoodPodAcrossARestart(t *testing.T) {
	f := newFolder(t, map[string]string{"web.yaml": manifest})
	read(t, f)
	for content, want := range map[string]string{
		"": "web.yaml is empty",
		manifest + "    volumeMounts: [{name: data, mountPath: /data}]\n": "web.yaml:9",
		manifest + "---\n" + manifest:                                     "holds one pod",
		strings.Replace(manifest, "name: web", "name: ../x", 1):           "web.yaml:4",
	} {
		write(t, f, "web.yaml", content)
		restarted := &Folder{Path: f.Path, LastGood: f.LastGood, Node: f.Node}
		if pods, problems := read(t, restarted); pods != web || !strings.Contains(problems, want) {
			t.Errorf("got %s and %s, want the old pod and %q", pods, problems, want)
		}
	}
	if err := os.Remove(filepath.Join(f.Path, "web.yaml")); err != nil {
		t.Fatal(err)
	}
	read(t, f)
	write(t, f, "web.yaml", "{")
	if pods, _ := read(t, f); pods != "" {
		t.Errorf("a pod that was removed is back: %s", pods)
	}
}

func TestOfSeveralFilesForOnePodTheFirstThatIsNoBackupCounts(t *testing.T) {
	other := strings.Replace(manifest, "demo:1", "demo:2", 1)
	pods, problems := read(t, newFolder(t, map[string]string{".web.swp": "x", "a.yaml.bak": other, "b.yaml": manifest, "c.yaml": other}))
	want := "[a.yaml.bak is ignored: its name marks it as a backup c.yaml is ignored: b.yaml also defines the pod default/web-n1]"
	if pods != web || problems != want {
		t.Errorf("got %s and %s", pods, problems)
	}
}

func TestAnImpossiblePortIsNamed(t *testing.T) {
	const manifest = "apiVersion: v1\nkind: Pod\nmetadata: {name: a}\nspec:\n  containers:\n  - name: a\n    image: a\n    ports:\n" +
		"    - containerPort: 80\n    - containerPort:\n    - containerPort: 80800\n"
	_, warnings, err := parse("f", []byte(manifest), "node")
	if err != nil || len(warnings) != 2 || !strings.HasPrefix(warnings[0].Error(), "f:10: spec.containers[0].ports[1].containerPort") {
		t.Errorf("got the warnings %v and the error %v", warnings, err)
	}
}
