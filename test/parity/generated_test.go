package parity

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"flag"
	"fmt"
	"maps"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"kermo.dev/test/internal/harness"
)

var (
	record = flag.Bool("record", false, "write the answers of upstream's apiserver to testdata/answers")
	shown  = flag.Int("shown", 15, "how many differences to print for each kind")
)

func startWithNamespace(t testing.TB) api {
	a := connect(t, harness.Start(t, withoutAdmission).APIServer)
	a.must(t, "POST", "/api/v1/namespaces", object{"metadata": object{"name": namespace}})
	return a
}

func TestAnswersAgreeWithUpstream(t *testing.T) {
	if *record && harness.Default.Resolve("apiserver") != harness.Upstream {
		t.Fatal("-record needs KERMO_PEER=apiserver")
	}
	a, deliberate := startWithNamespace(t), loadDifferences(t)
	// The versions of one resource share their objects, so they take turns.
	turns := map[string]*sync.Mutex{}
	for _, k := range loadKinds(t) {
		if turns[k.Plural] == nil {
			turns[k.Plural] = new(sync.Mutex)
		}
		turn := turns[k.Plural]
		t.Run(k.String(), func(t *testing.T) {
			t.Parallel()
			turn.Lock()
			defer turn.Unlock()
			e := &examination{T: t, kind: k, api: a, answers: map[string]string{}, tried: map[string]bool{}, touched: map[string]bool{}}
			e.run()
			e.checkCoverage()
			if file := "testdata/answers/" + k.String() + ".txt.gz"; *record {
				writeAnswers(t, file, e.answers)
			} else {
				e.compare(readAnswers(t, file), deliberate)
			}
		})
	}
}

// examination puts all questions about one kind.
type examination struct {
	*testing.T
	*kind
	api     api
	answers map[string]string // by question
	tried   map[string]bool   // sites, by request and context
	touched map[string]bool   // fields
}

func (e *examination) run() {
	all := make([][]site, len(e.Seeds))
	housed := map[string]bool{} // the fields whose parent some seed has
	for i, seed := range e.Seeds {
		all[i] = sites(e.goType(e), e.filled(e), seed)
		for _, s := range all[i] {
			housed[s.field] = housed[s.field] || s.parent != nil
		}
	}
	for i, seed := range e.Seeds {
		sites := slices.DeleteFunc(all[i], func(s site) bool { return s.parent == nil && housed[s.field] })
		name, target := fmt.Sprint(i), e.collection()+"/"+nameOf(seed)
		e.mutate(name+" create", "POST", e.collection(), asCreated(seed), sites, "")
		stored := e.plant(e, e.api, seed)
		e.answers[name+" owners"] = owners(stored)
		e.answers[name+" table"] = describeTable(e.api.sendAccepting(e, asTable, "GET", target, nil).body)

		current := with(seed, path{"metadata", "resourceVersion"}, at(e.steady(stored), path{"metadata", "resourceVersion"}))
		if e.Kind == "Job" || e.Kind == "Pod" { // the server completes their specs, which then cannot change
			current = with(with(current, path{"spec"}, stored["spec"]), path{"spec", "ephemeralContainers"}, at(seed, path{"spec", "ephemeralContainers"}))
		}
		e.mutate(name+" update", "PUT", target, asCreated(current), sites, "")
		for _, part := range slices.Sorted(maps.Keys(e.Parts)) {
			e.mutate(name+" "+part, "PUT", target+"/"+part, current, sites, part)
		}
		if i == 0 {
			e.askOnce(asCreated(current), stored)
		}
		deleted := e.api.send(e, "DELETE", target+"?dryRun=All", nil)
		e.answers[name+" delete"] = fmt.Sprint(deleted.code, deleted.body["kind"], at(deleted.body, path{"metadata", "finalizers"}),
			at(deleted.body, path{"metadata", "deletionGracePeriodSeconds"}))
	}
}

// mutate sends base, and then base with each change at each site, as dry runs.
func (e *examination) mutate(request, method, target string, base object, sites []site, part string) {
	var plain reply
	var usual []string
	for _, s := range sites {
		effort, key := e.effort(s, method == "POST", part), method+part+s.context()
		if effort == 0 || e.tried[key] {
			continue
		}
		if plain.code == 0 {
			plain = e.api.send(e, method, target+"?dryRun=All", base)
			e.answers[request], usual = describe(plain, base, nil), changes(base, plain.body)
		}
		e.tried[key], e.touched[s.field] = true, true
		for i, value := range s.values[:min(effort, len(s.values))] {
			label := strings.ReplaceAll(string(encode(value)), long, "<long>")
			if len(label) > 30 {
				label = fmt.Sprintf("#%d", i)
			}
			sent := with(base, s.path, value)
			e.answers[request+" "+s.path.String()+"="+label] = describe(e.api.send(e, method, target+"?dryRun=All", sent), sent, usual)
		}
	}
}

// askOnce puts the questions that concern the resource more than any one object.
func (e *examination) askOnce(current, stored object) {
	target, unversioned := e.collection()+"/"+nameOf(current), with(current, path{"metadata", "resourceVersion"}, nil)
	e.answers["update without a version"] = fmt.Sprint(e.api.send(e, "PUT", target+"?dryRun=All", unversioned).code)
	e.answers["update of nothing"] = fmt.Sprint(e.api.send(e, "PUT", target+"1?dryRun=All", with(unversioned, path{"metadata", "name"}, nameOf(current)+"1")).code)
	if scale := e.api.send(e, "GET", target+"/scale", nil); scale.code == 200 {
		e.answers["scale"] = string(encode([]any{scale.body["spec"], scale.body["status"]}))
	}
	for _, r := range e.api.must(e, "GET", e.root(), nil)["resources"].([]any) {
		if name := at(r, path{"name"}).(string); name == e.Plural || strings.HasPrefix(name, e.Plural+"/") {
			e.answers["discovery of "+name] = string(encode(r))
		}
	}
	fields := []string{"source", "status.successful", "reportingComponent"}
	for _, field := range fieldsOf(e.filled(e), "") {
		if strings.Count(field, ".") <= 1 && !strings.ContainsAny(field, "[{") {
			fields = append(fields, field)
		}
	}
	values := flatten(stored, "", map[string]string{})
	for _, field := range fields {
		selector := "metadata.name=" + nameOf(stored) + "," + field + "=" + strings.Trim(values[field], `"`)
		r := e.api.send(e, "GET", e.collection()+"?fieldSelector="+url.QueryEscape(selector), nil)
		items, _ := r.body["items"].([]any)
		e.answers["select "+field] = fmt.Sprint(r.code, len(items))
	}
}

func (e *examination) checkCoverage() {
	fields := slices.DeleteFunc(fieldsOf(e.filled(e), ""), func(field string) bool { return field == "apiVersion" || field == "kind" })
	missed := slices.DeleteFunc(slices.Clone(fields), func(field string) bool { return e.touched[field] })
	e.Logf("%d cases touch %d of %d field paths", len(e.answers), len(fields)-len(missed), len(fields))
	if len(missed) > 0 {
		e.Errorf("no case touches %v", missed)
	}
}

func (e *examination) compare(upstream map[string]string, deliberate []*regexp.Regexp) {
	questions := maps.Clone(upstream)
	maps.Copy(questions, e.answers)
	var excused, wrong int
	for _, question := range slices.Sorted(maps.Keys(questions)) {
		want, got := upstream[question], e.answers[question]
		if got == want || got == want+" "+warned {
			continue
		}
		line := fmt.Sprintf("%s %s | upstream: %s | here: %s", e.kind, question, want, got)
		if slices.ContainsFunc(deliberate, func(r *regexp.Regexp) bool { return r.MatchString(line) }) {
			excused++
		} else if wrong++; wrong <= *shown {
			e.Error(line)
		}
	}
	e.Logf("%d answers differ on purpose", excused)
	if wrong > 0 {
		e.Errorf("%d answers differ from upstream's", wrong)
	}
}

func loadDifferences(t testing.TB) (patterns []*regexp.Regexp) {
	text, err := os.ReadFile("testdata/differences.txt")
	harness.Must(t, err)
	for line := range strings.Lines(string(text)) {
		if line = strings.TrimSpace(line); line != "" && !strings.HasPrefix(line, "#") {
			patterns = append(patterns, regexp.MustCompile(line))
		}
	}
	return patterns
}

func writeAnswers(t testing.TB, file string, answers map[string]string) {
	var packed bytes.Buffer
	w, err := gzip.NewWriterLevel(&packed, gzip.BestCompression)
	harness.Must(t, err)
	for _, question := range slices.Sorted(maps.Keys(answers)) {
		fmt.Fprintf(w, "%s\t%s\n", question, answers[question])
	}
	harness.Must(t, w.Close())
	harness.Must(t, os.WriteFile(file, packed.Bytes(), 0o644))
}

func readAnswers(t testing.TB, file string) map[string]string {
	packed, err := os.ReadFile(file)
	harness.Must(t, err)
	r, err := gzip.NewReader(bytes.NewReader(packed))
	harness.Must(t, err)
	answers, lines := map[string]string{}, bufio.NewScanner(r)
	for lines.Buffer(nil, 1<<20); lines.Scan(); {
		question, answer, _ := strings.Cut(lines.Text(), "\t")
		answers[question] = answer
	}
	harness.Must(t, lines.Err())
	return answers
}
