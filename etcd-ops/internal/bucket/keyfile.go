package bucket

import (
	"cmp"
	"fmt"
	"os"

	"github.com/minio/minio-go/v7/pkg/credentials"
	"gopkg.in/ini.v1"

	"kermo.dev/staging/configfile"
)

// A keyFile is the path of a file in the format of ~/.aws/credentials, as a credentials.Provider.
type keyFile string

func (f keyFile) RetrieveWithCredContext(*credentials.CredContext) (credentials.Value, error) {
	return f.Retrieve()
}

func (f keyFile) IsExpired() bool { return false }

func (f keyFile) Retrieve() (keys credentials.Value, err error) {
	text, err := configfile.ReadText(string(f))
	if err != nil {
		return keys, err
	}
	parsed, err := ini.LoadSources(ini.LoadOptions{InsensitiveKeys: true, SpaceBeforeInlineComment: true}, text)
	if err != nil { // which quotes the line, and so perhaps the secret
		return keys, fmt.Errorf("%s has a line that is neither [PROFILE] nor NAME = VALUE", f)
	}
	name := cmp.Or(os.Getenv("AWS_PROFILE"), "default")
	profile := parsed.Section(name)
	keys = credentials.Value{
		AccessKeyID: profile.Key("aws_access_key_id").Value(), SecretAccessKey: profile.Key("aws_secret_access_key").Value(),
		SessionToken: profile.Key("aws_session_token").Value(), SignerType: credentials.SignatureV4,
	}
	if keys.AccessKeyID == "" || keys.SecretAccessKey == "" {
		return keys, fmt.Errorf("%s needs aws_access_key_id and aws_secret_access_key under [%s]", f, name)
	}
	return keys, nil
}
