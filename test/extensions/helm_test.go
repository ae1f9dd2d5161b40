//go:build peer

package extensions

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

func TestHelmInstallsUpgradesRollsBackAndUninstalls(t *testing.T) {
	c, chart := cluster(t), t.TempDir()
	a := connect(t, c.Config())
	for name, content := range map[string]string{
		"Chart.yaml":            "apiVersion: v2\nname: demo\nversion: 1.0.0\nkubeVersion: '>=1.30.0'\n",
		"values.yaml":           "color: red\n",
		"crds/widgets.yaml":     "---\n" + strings.ReplaceAll(widgets("helm.example.com", richWidgets), "\t", " "),
		"templates/web.yaml":    strings.NewReplacer(", namespace: kubectl", "", "web:1", "web:{{ .Values.color }}").Replace(webDeployment),
		"templates/widget.yaml": "apiVersion: helm.example.com/v1\nkind: Widget\nmetadata:\n  name: w\nspec:\n  color: {{ .Values.color }}\n",
		"templates/hook.yaml": "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: hook\n  annotations:\n" +
			"    helm.sh/hook: pre-install,post-upgrade,post-rollback\ndata:\n  color: {{ .Values.color }}\n",
	} {
		harness.WriteFile(t, filepath.Join(chart, name), content)
	}
	helm := func(args ...string) {
		t.Helper()
		command := exec.CommandContext(t.Context(), harness.PeerBin(t, "helm"), append(args, "--namespace=helm", "--kubeconfig="+c.AdminKubeconfig)...)
		command.Env = append(command.Environ(), "HOME="+t.TempDir())
		if out, err := command.CombinedOutput(); err != nil {
			t.Fatalf("helm %v: %v: %s", args, err, out)
		}
	}
	const widget, deployment = "/apis/helm.example.com/v1/namespaces/helm/widgets/w", "/apis/apps/v1/namespaces/helm/deployments/web"
	everythingIs := func(color string) {
		t.Helper()
		a.get(widget).is(200).has("spec.color", color)
		a.get(deployment).is(200, "web:"+color)
		a.get("/api/v1/namespaces/helm/configmaps/hook").is(200).has("data.color", color)
	}
	helm("install", "demo", chart, "--create-namespace")
	everythingIs("red")
	helm("upgrade", "demo", chart, "--set=color=blue")
	everythingIs("blue")
	helm("rollback", "demo", "1")
	everythingIs("red")
	helm("uninstall", "demo")
	a.get(widget).is(404)
	a.get(deployment).is(404)
}
