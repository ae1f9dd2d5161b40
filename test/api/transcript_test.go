package api

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
)

var record = flag.Bool("record", false, "write upstream's answers into the transcripts; needs KERMO_PEER=apiserver")

// A transcript is requests, each with the answer that upstream's apiserver gave to it:
//
//	METHOD PATH [+managed]
//	Header: value
//	BODY
//	-> CODE ANSWER
//
// ~ is the transcript's own namespace. Answers name resourceVersions $R1, $R2... and UIDs $U1... in
// order of appearance, and requests can use those names, and $list and $continue of the last list.
// A Status is cut down to what clients act on. Managed fields show only after +managed.
func TestVerbsAnswerAsUpstream(t *testing.T) {
	cluster := shared(t)
	if *record && cluster.Impl != harness.Upstream {
		t.Fatal("-record needs KERMO_PEER=apiserver")
	}
	files, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(files) == 0 {
		t.Fatalf("no transcripts: %v", err)
	}
	for _, file := range files {
		name := strings.TrimSuffix(filepath.Base(file), ".txt")
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			text, err := os.ReadFile(file)
			harness.Must(t, err)
			s := script{server: cluster.APIServer, namespace: newNamespace(t, cluster.Client(t), name), names: map[string]string{}}
			var played []string
			for block := range strings.SplitSeq(strings.TrimSpace(string(text)), "\n\n") {
				asked, want, _ := strings.Cut(block, "\n-> ")
				got := s.play(t, asked)
				if played = append(played, asked+"\n-> "+got); got != want && !*record {
					t.Errorf("%s\n got %s\nwant %s", asked, got, want)
				}
			}
			if *record {
				harness.Must(t, os.WriteFile(file, []byte(strings.Join(played, "\n\n")+"\n"), 0o644))
			}
		})
	}
}

type script struct {
	server    *harness.APIServer
	namespace string
	names     map[string]string // $R1 to its value
	managed   bool
}

var (
	variable   = regexp.MustCompile(`\$(R\d+|U\d+|list|continue)`)
	headerLine = regexp.MustCompile(`^(Accept|Content-Type): `)
	timestamp  = regexp.MustCompile(`^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$`)
	age        = regexp.MustCompile(`^\d+[sm](\d+s)?$`)
	generated  = regexp.MustCompile(`^gen-[a-z0-9]{5}$`)
)

func (s *script) play(t *testing.T, asked string) string {
	asked = variable.ReplaceAllStringFunc(asked, func(name string) string { return s.names[name] })
	lines := slices.DeleteFunc(strings.Split(asked, "\n"), func(line string) bool { return strings.HasPrefix(line, "#") })
	words, lines := strings.Fields(lines[0]), lines[1:]
	s.managed = slices.Contains(words, "+managed")
	var headers []string
	for len(lines) > 0 && headerLine.MatchString(lines[0]) {
		headers, lines = append(headers, lines[0]), lines[1:]
	}
	got := send(t, s.server, words[0], strings.ReplaceAll(words[1], "~", "namespaces/"+s.namespace), strings.Join(lines, "\n"), headers...)

	answer := fmt.Sprint(got.code)
	if warnings := got.header.Values("Warning"); len(warnings) > 0 {
		answer += fmt.Sprintf(" (%d warnings)", len(warnings))
	}
	if mediaType := got.header.Get("Content-Type"); !strings.HasPrefix(mediaType, "application/json") {
		return answer + " " + mediaType
	}
	separator := " "
	for decoder := json.NewDecoder(bytes.NewReader(got.body)); decoder.More(); separator = "\n   " {
		var document any
		harness.Must(t, decoder.Decode(&document))
		encoded, err := json.Marshal(s.normalize("", document))
		harness.Must(t, err)
		answer += separator + string(encoded)
	}
	return answer
}

func (s *script) normalize(key string, value any) any {
	switch value := value.(type) {
	case map[string]any:
		s.trim(value)
		for _, key := range slices.Sorted(maps.Keys(value)) {
			value[key] = s.normalize(key, value[key])
		}
	case []any:
		for i := range value {
			value[i] = s.normalize("", value[i])
		}
	case string:
		switch {
		case key == "resourceVersion":
			return s.name("$R", value)
		case key == "uid":
			return s.name("$U", value)
		case timestamp.MatchString(value), age.MatchString(value):
			return "TIME"
		case generated.MatchString(value):
			return "GENERATED"
		}
	}
	return value
}

// trim removes from an object what may differ between two right answers.
func (s *script) trim(object map[string]any) {
	if !s.managed {
		delete(object, "managedFields")
	}
	delete(object, "description")
	metadata, _ := object["metadata"].(map[string]any)
	if object["kind"] == "Status" {
		delete(object, "message")
		details, _ := object["details"].(map[string]any)
		causes, _ := details["causes"].([]any)
		var brief []string
		for _, each := range causes {
			cause := each.(map[string]any)
			brief = append(brief, fmt.Sprint(cause["field"], " ", cause["reason"]))
		}
		if slices.Sort(brief); len(brief) > 0 {
			details["causes"] = slices.Compact(brief)
		}
		if object["status"] == "Failure" && len(details) == 0 {
			delete(object, "details")
		}
	}
	// The revision of a list or a bookmark depends on what else is written meanwhile.
	if version, ok := metadata["resourceVersion"].(string); ok && metadata["name"] == nil {
		s.names["$list"] = version
		delete(metadata, "resourceVersion")
	}
	if token, ok := metadata["continue"].(string); ok {
		s.names["$continue"], metadata["continue"] = token, "TOKEN"
	}
}

func (s *script) name(prefix, value string) string {
	for n := 1; ; n++ {
		name := fmt.Sprint(prefix, n)
		if known, taken := s.names[name]; !taken || known == value {
			s.names[name] = value
			return name
		}
	}
}
