//go:build bench

package bench

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"kermo.dev/test/internal/harness"
)

// corpusDefinitions returns the documents of the corpus that are CustomResourceDefinitions.
func corpusDefinitions(t *testing.T) (definitions []string) {
	dir := os.Getenv("KERMO_CORPUS")
	expected, err := os.ReadFile(filepath.Join(dir, "expected.tsv"))
	if err != nil {
		t.Fatalf("set KERMO_CORPUS to a folder of manifests, with an expected.tsv that lists them: %v", err)
	}
	for line := range strings.Lines(string(expected)) {
		name, _, _ := strings.Cut(line, "\t")
		data, err := os.ReadFile(filepath.Join(dir, name))
		harness.Must(t, err)
		for document := range bytes.SplitSeq(data, []byte("\n---\n")) {
			if bytes.Contains(document, []byte("\nkind: CustomResourceDefinition\n")) {
				definitions = append(definitions, string(document))
			}
		}
	}
	return definitions
}

func TestControlPlaneWithDefinitions(t *testing.T) {
	definitions := corpusDefinitions(t)
	const start, rest = "start to ready", "memory of the three daemons"
	compare(t, []figure{{start, inSeconds, 4, 10}, {rest, inBytes, 3, 5}}, func(t *testing.T, r *run) {
		c := harness.New(t)
		c.StartEtcd(t)
		c.StartAPIServer(t, r.impl)
		c.KubectlWithInput(t, strings.Join(definitions, "\n---\n"), "create", "-f", "-")
		c.Kubectl(t, "wait", "crd", "--all", "--for=condition=Established", "--timeout=90s")
		c.Restart(t)
		r.record(start, time.Since(c.Started).Seconds())
		scheduler, controllers := c.StartScheduler(t, r.impl), c.StartControllerManager(t, r.impl)
		time.Sleep(time.Until(scheduler.Started.Add(20 * time.Second)))
		t.Logf("%d definitions; apiserver %s", len(definitions), inBytes.format(memory(t, c.PID())))
		r.record(rest, memory(t, c.PID())+memory(t, scheduler.PID())+memory(t, controllers.PID()))
	})
}
