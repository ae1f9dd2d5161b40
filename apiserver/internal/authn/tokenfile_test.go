package authn

import (
	"crypto/sha256"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func readTokens(t *testing.T, content string) (*staticTokens, error) {
	path := filepath.Join(t.TempDir(), "tokens.csv")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return readTokenFile(path)
}

func TestATokenFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	want := &staticTokens{sha256.Sum256([]byte("secret")): {Name: "ann", UID: "1", Groups: []string{"dev", "ops"}}}
	for _, content := range []string{
		`secret,ann,1,"dev,ops"`,
		"\ufeff# people\r\n\r\nsecret,ann,1,\"dev,ops\"\r\n",
		" secret , ann , 1 , \"dev, ops\"\n  \n",
		"secret,ann,1,\"dev,ops\",\n,,,\n",
	} {
		if got, err := readTokens(t, content); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%q gave %v, %v", content, got, err)
		}
	}
}

func TestAnAmbiguousTokenFileIsRefusedWithoutQuotingAToken(t *testing.T) {
	for content, want := range map[string]string{
		"secret;ann;1":                 ":1: a line needs",
		"secret,ann,1,dev,ops":         ":1: too many columns",
		"secret,ann,1\nsecret,bob,2\n": ":2: this token stands",
	} {
		if _, err := readTokens(t, content); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q gave %v", content, err)
		}
	}
}
