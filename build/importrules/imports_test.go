// Package importrules guards who may import what. Each ban has its reason.
package importrules

import (
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// A ban keeps the packages that match from away from those that match to, but for those that match unless.
type ban struct {
	from, to, unless string
	// linked also bans reaching them through other packages.
	linked bool
	why    string
}

const (
	smallDaemons = `^kermo\.dev/(scheduler|controller-manager|kubelet|proxy)/`
	apiserver    = `^kermo\.dev/apiserver/internal/`
)

var bans = []ban{
	{from: `^kermo\.dev/`, to: `^k8s\.io/kubernetes(/|$)`, linked: true, why: "Kermo is an implementation of its own"},
	{
		from: `^kermo\.dev/`, to: `^k8s\.io/apiserver/pkg/(server|registry|endpoints/handlers|storage/(cacher|etcd3))(/|$)`,
		why: "these are what Kermo replaces, and where upstream's time and memory go",
	},
	{from: smallDaemons, to: `^go\.etcd\.io/`, linked: true, why: "only the apiserver and etcd-ops reach etcd"},
	{from: `^kermo\.dev/(bootstrap|staging)/`, to: `^go\.etcd\.io/`, linked: true, why: "only the apiserver and etcd-ops reach etcd"},
	{from: smallDaemons, to: `/cel-go/`, linked: true, why: "CEL costs every process megabytes"},
	{from: smallDaemons, to: `^k8s\.io/client-go/(kubernetes|informers)$`, linked: true, why: "the full clientset links every API group; use staging/kube"},

	// In the apiserver, imports follow a request, and never run back.
	{from: apiserver + `(store|wire|request|admission|budget)$`, to: apiserver, why: "these are the bottom of the request path"},
	{from: apiserver + `watchcache$`, to: apiserver, unless: apiserver + `store$`, why: "the cache knows bytes, not kinds"},
	{
		from: apiserver + `rest$`, to: apiserver, unless: apiserver + `(admission|apischema|budget|managed|request|store|watchcache|wire)$`,
		why: "resources and plugins plug into the verbs, which know none of them",
	},
	{from: apiserver, to: apiserver + `serving$`, why: "only main wires the port"},
}

// graph maps each package to its imports, without those of tests.
type graph map[string][]string

func (g graph) reachable(from string, seen map[string]bool) map[string]bool {
	for _, next := range g[from] {
		if !seen[next] {
			seen[next] = true
			g.reachable(next, seen)
		}
	}
	return seen
}

func moduleOf(pkg string) string {
	if rest, ours := strings.CutPrefix(pkg, "kermo.dev/"); ours {
		module, _, _ := strings.Cut(rest, "/")
		return module
	}
	return ""
}

func (g graph) violations() (found []string) {
	for pkg, imports := range g {
		for _, imported := range imports {
			if own, other := moduleOf(pkg), moduleOf(imported); own != "" && other != "" && other != own && other != "staging" {
				found = append(found, pkg+" imports "+imported+": a module imports nothing of the project but staging")
			}
		}
	}
	for _, b := range bans {
		from, to, unless := regexp.MustCompile(b.from), regexp.MustCompile(b.to), regexp.MustCompile(b.unless)
		for pkg, imports := range g {
			if !from.MatchString(pkg) {
				continue
			}
			if b.linked {
				imports = slices.Collect(maps.Keys(g.reachable(pkg, map[string]bool{})))
			}
			banned := slices.IndexFunc(imports, func(i string) bool { return to.MatchString(i) && (b.unless == "" || !unless.MatchString(i)) })
			if banned >= 0 {
				found = append(found, pkg+" reaches "+imports[banned]+": "+b.why)
			}
		}
	}
	slices.Sort(found)
	return found
}

func goList(t *testing.T, args ...string) []string {
	t.Helper()
	cmd := exec.Command("go", append([]string{"list"}, args...)...)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("go list %v: %v", args, err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func TestImportsKeepTheRules(t *testing.T) {
	g := graph{}
	for _, line := range goList(t, "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "kermo.dev/...") {
		words := strings.Fields(line)
		g[words[0]] = words[1:]
	}
	if g["kermo.dev/apiserver/cmd/kermo-apiserver"] == nil {
		t.Fatal("the workspace's packages were not found")
	}
	for _, violation := range g.violations() {
		t.Error(violation)
	}
}

func TestBrokenRulesAreFound(t *testing.T) {
	for name, g := range map[string]graph{
		"another daemon": {"kermo.dev/kubelet/internal/pod": {"kermo.dev/proxy/internal/model"}},
		"linked etcd":    {"kermo.dev/scheduler/cmd/x": {"example.com/lib"}, "example.com/lib": {"go.etcd.io/etcd/client/v3"}},
		"backwards":      {"kermo.dev/apiserver/internal/watchcache": {"kermo.dev/apiserver/internal/rest"}},
	} {
		if found := g.violations(); len(found) != 1 {
			t.Errorf("%s: found %q", name, found)
		}
	}
}

// Otherwise a module built alone would compile client-go anew, and run other code than was tested.
func TestAllModulesRequireOneVersionOfEachDependency(t *testing.T) {
	requirement := regexp.MustCompile(`(?m)^\t(\S+) (v\S+)`)
	type use struct{ version, module string }
	first := map[string]use{}
	for _, dir := range goList(t, "-m", "-f", "{{.Dir}}") {
		text, err := os.ReadFile(filepath.Join(dir, "go.mod"))
		if err != nil {
			t.Fatal(err)
		}
		for _, match := range requirement.FindAllStringSubmatch(string(text), -1) {
			this := use{version: match[2], module: filepath.Base(dir)}
			if earlier, seen := first[match[1]]; !seen {
				first[match[1]] = this
			} else if earlier.version != this.version {
				t.Errorf("%s: %v but %v; run make tidy", match[1], earlier, this)
			}
		}
	}
	if len(first) == 0 {
		t.Fatal("no requirement was found")
	}
}
