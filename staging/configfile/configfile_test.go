package configfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func utf16(t *testing.T, order unicode.Endianness, bom unicode.BOMPolicy, text string) string {
	encoded, err := unicode.UTF16(order, bom).NewEncoder().String(text)
	if err != nil {
		t.Fatal(err)
	}
	return encoded
}

func TestEverySpellingOfAFileReadsTheSame(t *testing.T) {
	const clean = "name: é😀\nenabled: true\nmode: 420\nscript: |\n  a\n  b\n"
	const want = `{"name":"é😀","enabled":true,"mode":420,"script":"a\nb\n"}`
	windows := strings.ReplaceAll(clean, "\n", "\r\n")
	for name, text := range map[string]string{
		"clean":               clean,
		"CRLF and a mark":     "\uFEFF" + windows,
		"CR":                  strings.ReplaceAll(clean, "\n", "\r"),
		"PowerShell":          utf16(t, unicode.LittleEndian, unicode.UseBOM, windows),
		"UTF-16 without mark": utf16(t, unicode.BigEndian, unicode.IgnoreBOM, clean),
		"empty documents":     "# a comment\n---\n---\n\uFEFF" + clean + "---\n# nothing\n",
		"YAML 1.1":            strings.NewReplacer("true", "yes", "420", "0644").Replace(clean),
		"merged":              "name: é😀\n<<: {name: other, enabled: true, mode: 420, script: \"a\\nb\\n\"}",
		"JSON":                "{\n\t\"name\": \"\\u00e9\\ud83d\\ude00\",\n\t\"enabled\": true, \"mode\": 420, \"script\": \"a\\nb\\n\"\n}",
	} {
		docs, err := Parse("f", []byte(text))
		if err != nil || len(docs) != 1 {
			t.Errorf("%s: %d documents, %v", name, len(docs), err)
		} else if string(docs[0].JSON) != want {
			t.Errorf("%s reads as %s", name, docs[0].JSON)
		}
	}
}

func TestEveryDocumentOfAFileIsReturned(t *testing.T) {
	for _, text := range []string{"kind: A\n---\nkind: B\n", "{\"kind\": \"A\"}\n\n{\"kind\": \"B\"}"} {
		docs, err := Parse("f", []byte(text))
		if err != nil || len(docs) != 2 || docs[1].Kind != "B" || docs[1].Line != 3 {
			t.Errorf("%q gives %v, %v", text, docs, err)
		}
	}
}

func TestComplaintsNameTheLineAndTheField(t *testing.T) {
	type settings struct {
		Name  string `json:"name"`
		Items []struct {
			Port    int             `json:"port"`
			Timeout metav1.Duration `json:"timeout"`
		} `json:"items"`
	}
	bomb := "a0: &a0 [x, x, x, x]\n"
	for i := 1; i < 20; i++ {
		bomb += fmt.Sprintf("a%d: &a%[1]d [*a%[2]d, *a%[2]d, *a%[2]d, *a%[2]d]\n", i, i-1)
	}
	for text, want := range map[string]string{
		"items:\n- port: 1\n- prot: 2\n":           "f:3: items[1].prot: unknown field",
		"{\n\"name\": \"a\",\n\"Name\": \"b\"}":    "f:3: Name: unknown field",
		"name: a\nitems: []\nname: b\n":            "f:3: name: duplicate field, also set on line 1",
		"items:\n- port: 1\n- port: http\n":        "f:3: items[1].port: found string where int belongs",
		"items:\n- port: 1\n  timeout: 5 parsec\n": "f:3: items[0].timeout: time: unknown unit",
		"name: no\n":                 "f:1: name: found a bool where a string belongs; put the value in quotes",
		"items:\n\t- port: 1\n":      "line 2 is indented with a tab",
		"name: a\n---\nname: b\n":    "f:3: a second document",
		"# nothing\n":                "f: the file is empty",
		"name: a\nitems: caf\xe9\n":  "f:2: this is not UTF-8",
		"name: {{ .Values.name }}\n": "template",
		"name:\u00a0a\nitems: []\n":  "line 1 has a no-break space",
		"```yaml\nname: a\n```\n":    "line 1 is a Markdown code fence",
		"// a\n{\n\"name\": 1}":      "line 1 is a // comment",
		"- a\n":                      "f:1: a document must be an object",
		"items: &self [*self]\n":     "too deep",
		bomb:                         "too large",
	} {
		path := filepath.Join(t.TempDir(), "f")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		warnings, err := Load(path, &settings{})
		if got := fmt.Sprint(errors.Join(append(warnings, err)...)); !strings.Contains(got, want) {
			t.Errorf("%q gives %q, not %q", text, got, want)
		}
	}
}
