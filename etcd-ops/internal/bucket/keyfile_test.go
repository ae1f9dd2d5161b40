package bucket

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestKeysAreReadAsPeopleSaveThemAndNeverQuoted(t *testing.T) {
	t.Setenv("AWS_PROFILE", "")
	const clean = "[default]\naws_access_key_id = id\naws_secret_access_key = a#secret\n"
	windows := strings.ReplaceAll(clean, "\n", "\r\n")
	for text, complaint := range map[string]string{
		clean:              "",
		"\uFEFF" + windows: "",
		"\xff\xfe" + strings.Join(strings.Split(windows, ""), "\x00") + "\x00": "",
		strings.Replace(clean, "default", "prod", 1):                           "under [default]",
		strings.Replace(clean, "= a#", "a#", 1):                                "NAME = VALUE",
	} {
		path := filepath.Join(t.TempDir(), "keys")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		keys, err := keyFile(path).Retrieve()
		if complaint == "" && (err != nil || keys.AccessKeyID != "id" || keys.SecretAccessKey != "a#secret") {
			t.Errorf("%q gives %+v, %v", text, keys, err)
		}
		if complaint != "" && (err == nil || !strings.Contains(err.Error(), complaint) || strings.Contains(err.Error(), "a#secret")) {
			t.Errorf("%q gives %v, want an error with %q and without the secret", text, err, complaint)
		}
	}
}
